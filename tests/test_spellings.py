"""Less common spellings of splits and channels."""

import pytest
from data_builders import LABEL_SETS, write_dataset, write_images

import proteinkappa as pk

MARKS = ["train"] * 4 + ["valid"] * 4 + ["test"] * 4


@pytest.mark.parametrize("values", [("train", "tune", "Hold-out"), ("Training", "internal val", "external_test")])
def test_split_cells_with_qualifiers_are_followed(tmp_path, values):
    write_dataset(tmp_path, label=LABEL_SETS, cohort=[value for value in values for _ in range(4)])
    assert pk.load_samples(tmp_path).folds.tolist() == MARKS


def test_split_column_of_codes_is_refused(tmp_path):
    write_dataset(tmp_path, label=LABEL_SETS, split=[0, 1, 2] * 4)
    with pytest.raises(pk.InputError, match="expected train, valid or test"):
        pk.load_samples(tmp_path)
    assert pk.load_samples(tmp_path, fold_column="split").folds.tolist() == ["0", "1", "2"] * 4


def test_split_directories_with_a_common_prefix_are_not_classes(tmp_path):
    splits = ["train", "val", "test"]
    write_images(tmp_path, [f"seg_{split}/{name}/{split}{i}.png" for split in splits for name in "ab" for i in "01"])
    samples = pk.load_samples(tmp_path, task="multilabel")
    assert (samples.labels.names, sorted(samples.folds)) == (("a", "b"), sorted(MARKS))


def test_channel_before_an_id_with_separators(tmp_path):
    wells = [f"{label}/VID1_{{}}_{label.upper()}0{column}" for label in "ab" for column in "123"]
    write_images(tmp_path, [f"{well.format(name)}_1_00d00h00m.png" for well in wells for name in ("green", "phase")])
    with pytest.raises(pk.InputError, match="contain the channels 'green', 'phase'"):
        pk.load_samples(tmp_path)
    samples = pk.load_samples(tmp_path, file_pattern="VID1_{channel}_{id}.png")
    assert (len(samples), samples.channels) == (6, ("green", "phase"))
