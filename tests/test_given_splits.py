"""Splits that a data set gives as id lists, abbreviations or holdout directories."""

import json

import pytest
from data_builders import IDS, LABEL_SETS, write_columns, write_dataset, write_images

import proteinkappa as pk

MARKS = ["train"] * 6 + ["valid"] * 3 + ["test"] * 3
PARTS = IDS[:6], IDS[6:9], IDS[9:]


def write_unsplit_dataset(root, **columns):
    write_columns(root / "labels.csv", id=IDS, label=LABEL_SETS, **columns)
    return write_images(root, [f"images/{id}.png" for id in IDS])


@pytest.mark.parametrize(
    ("names", "header", "line"),
    [
        (["train.txt", "val.txt", "test.txt"], "", "{}\n"),
        (["splits/Train.lst", "splits/Dev.lst", "splits/Test.lst"], "", "./images/{}.png 1\r\n"),
        (["ImageSets/Main/trainval.txt", "ImageSets/Main/val.txt", "ImageSets/Main/test.txt"], "", "{}.PNG\n"),
        (["tr_names.txt", "val_names.txt", "holdout_names.txt"], "", "{},"),
        (["train_ids.txt", "valid_ids.csv", "test_ids.csv"], "image,camera\n", '"{}",a\n'),
    ],
)
def test_id_lists_mark_the_split(tmp_path, names, header, line):
    write_unsplit_dataset(tmp_path)
    for name, ids in zip(names, PARTS, strict=True):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(header + "".join(map(line.format, ids)))
    samples = pk.load_samples(tmp_path)
    assert (samples.ids, samples.folds.tolist(), samples.left_out) == (IDS, MARKS, ())


def test_list_of_patients_marks_their_rows(tmp_path):
    write_unsplit_dataset(tmp_path, patient_id=[row // 3 for row in range(12)])
    (tmp_path / "test_patients.txt").write_text("0\n3\n")
    assert pk.load_samples(tmp_path).folds.tolist() == ["test"] * 3 + ["train"] * 6 + ["test"] * 3


def test_id_lists_mark_class_directories(tmp_path):
    write_images(tmp_path, [f"images/{name}/{number}.png" for name in ("nucleus", "cytosol") for number in range(3)])
    (tmp_path / "test.txt").write_text("nucleus/1\ncytosol/2\n")
    samples = pk.load_samples(tmp_path, task="multilabel")
    assert samples.folds.tolist() == ["train", "train", "test", "train", "test", "train"]


def test_rows_in_no_list_are_left_out(tmp_path):
    write_unsplit_dataset(tmp_path)
    for name, ids in zip(["train.txt", "val.txt"], PARTS, strict=False):
        (tmp_path / name).write_text("\n".join(ids))
    samples = pk.load_samples(tmp_path)
    assert (samples.ids, samples.left_out[0]) == (IDS[:9], "3 rows in none of the split's id lists")


def test_list_of_a_test_directory_does_not_mark_training_rows_with_the_same_names(tmp_path):
    write_images(write_dataset(tmp_path), [f"test/{id}.png" for id in IDS[:3]])
    write_columns(tmp_path / "test.csv", id=IDS[:3])
    assert pk.load_samples(tmp_path).folds is None


@pytest.mark.parametrize("names", [("TR", "VA", "TE"), ("trn", "vld", "tst"), ("train", "dev", "eval")])
def test_split_column_is_recognised_by_its_values(tmp_path, names):
    cells = [names[["train", "valid", "test"].index(mark)] for mark in MARKS]
    assert pk.load_samples(write_unsplit_dataset(tmp_path, cohort=cells)).folds.tolist() == MARKS


def test_state_abbreviations_are_not_a_split(tmp_path):
    assert pk.load_samples(write_unsplit_dataset(tmp_path, state=["VA", "TX", "TE"] * 4)).folds is None


@pytest.mark.parametrize(
    ("names", "expected"), [(["train", "holdout"], {"test"}), (["train", "val", "holdout"], {"valid", "test"})]
)
def test_holdout_directory_never_trains(tmp_path, names, expected):
    write_images(tmp_path, [f"{part}/{name}/{part}{name}.png" for part in names for name in "ab"])
    assert set(pk.load_samples(tmp_path, task="multilabel").folds[2:]) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("splits.csv", "image,split\n" + "".join(f"{id},{mark}\n" for id, mark in zip(IDS, MARKS, strict=True))),
        ("split.json", json.dumps(dict(zip(["train", "val", "test"], PARTS, strict=True)))),
    ],
    ids=["table", "json"],
)
def test_one_file_assigns_all_parts(tmp_path, name, text):
    (write_unsplit_dataset(tmp_path) / name).write_text(text)
    samples = pk.load_samples(tmp_path)
    assert samples.folds.tolist() == MARKS
    assert f"by {name!r}" in samples.describe()[-1]


@pytest.mark.parametrize("name", ["val_predictions.csv", "eval_log.txt", "smoke_test.txt", "train_blurry.txt"])
def test_other_files_with_ids_do_not_mark_the_split(tmp_path, name):
    (write_unsplit_dataset(tmp_path) / name).write_text("\n".join(IDS[:3]))
    (tmp_path / "held_out.txt").write_text("\n".join([*IDS[9:], "s99"]))
    samples = pk.load_samples(tmp_path)
    assert samples.folds.tolist() == ["train"] * 9 + ["test"] * 3
    assert samples.left_out == ("1 entries of 'held_out.txt' that match no row ('s99')", repr(name))


@pytest.mark.parametrize(("name", "flags"), [("holdout", "01"), ("in_test_set", "01"), ("is_training_image", "10")])
def test_boolean_column_named_for_a_part_is_followed(tmp_path, name, flags):
    samples = pk.load_samples(write_unsplit_dataset(tmp_path, **{name: [flags[0]] * 9 + [flags[1]] * 3}))
    assert (samples.folds == "train").tolist() == [True] * 9 + [False] * 3
