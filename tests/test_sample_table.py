"""The sample table gives the same samples when it is passed back, and an edit is used as it is."""

import shutil

import numpy as np
import pandas as pd
import pytest
from data_builders import IDS, LABEL_SETS, write_dataset, write_images
from helpers import TINY

import proteinkappa as pk
from proteinkappa.runs.planning import plan_run
from proteinkappa.runs.run_directory import compute_fingerprint
from proteinkappa.samples.loading import load_samples_like
from proteinkappa.samples.sample_table import write_sample_table
from proteinkappa.samples.unlabelled import as_unlabelled

CHANNEL_FILES = ["{id}_red.png", "{id}_green.png"]
PATIENTS, PARTS = np.arange(12) // 2, np.repeat(["train", "val", "test"], 4)
DATASETS = {  # The file names, the columns and the options
    "grades": (["{id}.png"], {"grade": [0, 1, 4] * 4, "patient": PATIENTS, "set": PARTS}, {}),
    "one row per patient": (["{id}.png"], {"grade": [0, 1, 4] * 4, "patient": np.arange(12) + 100}, {}),
    "class numbers": (["{id}.png"], {"label": [0, 1, 4] * 4, "fold": [0, 1, -1] * 4}, {"task": "multilabel"}),
    "channels": (CHANNEL_FILES, {"label": LABEL_SETS}, {}),
    "class columns": (CHANNEL_FILES, {"z": [1, 1, 0] * 4, "y": [0, 1, 1] * 4}, {"class_names": ["Z", "Y"]}),
    "named grades": (["{id}.png"], {"grade": ["b", "c", "a"] * 4}, {"grades": ["c", "b", "a", "d"]}),
    "names with spaces": (["{id}.png"], {"label": ["No DR", "=x", ""] * 4}, {"label_sep": "|", "allow_empty": True}),
    "pattern": (["DAPI/{id}.tif", "GFP/{id}.tif"], {"label": LABEL_SETS}, {"file_pattern": "{channel}/{id}.tif"}),
}


def load_example(root, name):
    templates, columns, options = DATASETS[name]
    write_images(root / "test", [template.format(id="t1") for template in templates])
    return pk.load_samples(
        write_dataset(root, templates, "colour" if len(templates) == 1 else "grey", **columns), **options
    )


def summarise_samples(samples):
    names = ["labels", "layout", "header", "root", "test_directory", "image_kind", "group_column"]
    names += ["individual_names"]
    return [samples.to_frame().to_dict(), *(getattr(samples, name) for name in names)]


@pytest.mark.parametrize("name", DATASETS)
def test_frame_and_file_give_the_same_samples(tmp_path, name):
    samples = load_example(tmp_path / "data", name)
    write_sample_table(path := tmp_path / "samples.csv", samples)
    for data in (samples.to_frame(), path):
        assert summarise_samples(pk.load_samples(data)) == summarise_samples(samples)
        assert as_unlabelled(data, samples.layout).sources == samples.files
        assert load_samples_like(data, samples.labels, samples.layout).targets.tolist() == samples.targets.tolist()


@pytest.mark.parametrize("name", ["grades", "class numbers", "channels"])
def test_table_without_its_metadata_keeps_the_task(tmp_path, name):
    samples = load_example(tmp_path / "data", name)
    samples.to_frame().to_csv(path := tmp_path / "copy.csv", index=False)
    for data in (path, pd.read_csv(path)):
        assert pk.load_samples(data).to_frame().equals(samples.to_frame())


def test_columns_are_the_id_label_files_group_and_split(tmp_path):
    frame = load_example(tmp_path, "channels").to_frame()
    files = {f"file_{name}": str(tmp_path / f"train/s02_{name}.png") for name in ("red", "green")}
    assert frame.loc[2].to_dict() == {"id": "s02", "label": "a|b", **files, "group": "", "split": "train"}


def test_table_is_read_after_it_has_moved_with_the_data(tmp_path):
    (tmp_path / "old/runs/first").mkdir(parents=True)
    write_sample_table(tmp_path / "old/runs/first/samples.csv", load_example(tmp_path / "old/data", "channels"))
    (tmp_path / "new").mkdir()
    moved = shutil.move(tmp_path / "old", tmp_path / "new/project")
    expected = pk.load_samples(moved / "data")
    assert summarise_samples(pk.load_samples(moved / "runs/first/samples.csv")) == summarise_samples(expected)


def test_edits_are_used_and_nothing_is_inferred(tmp_path):
    frame = load_example(tmp_path, "channels").to_frame()[2:]
    (tmp_path / "test.txt").write_text("s02")
    frame = frame.assign(id=[f"{row // 2}_{'LR'[row % 2]}" for row in range(10)], patient=PATIENTS[2:], is_test=1)
    assert (pk.load_samples(frame).groups, pk.load_samples(frame).folds) == (None, None)
    frame.loc[2:3, ["label", "group", "split"]] = ["a|new", "x", "Validation"]
    samples = pk.load_samples(frame)
    assert samples.labels.decode(samples.targets)[0] == ["a", "new"]
    assert (len(set(samples.groups)), samples.folds[1:3].tolist()) == (9, ["valid", "train"])


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [("split", "tset", "expected train"), ("id", IDS[1], "id is repeated"), ("label", 7, "not among `grades`")],
)
def test_invalid_edit_is_refused_with_its_line(tmp_path, column, value, message):
    frame = load_example(tmp_path, "grades").to_frame().astype(object)
    frame.loc[0, column] = value
    with pytest.raises(pk.InputError, match=rf"(?s){message}.*line 1 "):
        pk.load_samples(frame)


def test_label_table_with_the_same_columns_is_still_joined_to_its_images(tmp_path):
    write_dataset(tmp_path, label=LABEL_SETS, file=[f"{id}.png" for id in IDS], group=PATIENTS, split=PARTS)
    assert pk.load_samples(tmp_path / "train.csv").files[0] == str(tmp_path / "train/s00.png")


def test_sample_table_in_the_data_directory_changes_nothing(tmp_path):
    expected = load_example(tmp_path, "grades").to_frame()
    (tmp_path / "train.csv").rename(tmp_path / "sheet.csv")
    write_sample_table(tmp_path / "samples.csv", pk.load_samples(tmp_path).take(np.arange(6)))
    assert pk.load_samples(tmp_path).to_frame().equals(expected)


def test_run_writes_a_table_that_gives_the_same_plan(eyes, eyes_run, tmp_path):
    assert "samples.csv" in eyes_run.summary["files"]
    plans = [plan_run(data, tmp_path, TINY)[1] for data in (eyes, eyes_run.path / "samples.csv")]
    assert compute_fingerprint(plans[0]) == compute_fingerprint(plans[1])
    assert plans[0].dataset.test.sources == plans[1].dataset.test.sources


def test_audit_writes_the_table_and_replaces_neither_labels_nor_edits(own_eyes, tmp_path, cli):
    path = tmp_path / "table.csv"
    assert [cli("audit", own_eyes, "--samples", path)[0] for _ in range(2)] == [0, 0]
    assert pk.load_samples(path).to_frame().equals(pk.load_samples(own_eyes).to_frame())
    path.write_text(path.read_text().replace(",train\n", ",test\n", 1))
    for existing in (path, own_eyes / "train.csv"):
        expected = existing.read_bytes()
        assert "is not replaced" in cli("audit", own_eyes, "--samples", existing)[2]
        assert existing.read_bytes() == expected


def test_pseudo_labelled_images_are_not_named_as_left_out(own_eyes, tmp_path, caplog):
    (own_eyes / "test_labels.csv").unlink()
    pool = shutil.copytree(own_eyes / "test_images", own_eyes / "pool")
    table = pd.read_csv(own_eyes / "train.csv")
    table[:90].to_csv(own_eyes / "train.csv", index=False)
    for directory, ids in [(pool, ["te00000"]), (own_eyes / "train_images", table.id_code[90:])]:
        pd.DataFrame({"id": ids, "score": 1.5}).to_csv(own_eyes / "soft.csv", index=False)
        splits = plan_run(
            own_eyes, tmp_path / "run", TINY | {"pseudo": own_eyes / "soft.csv", "pseudo_images": directory}
        )[1]
        left_out = " ".join(splits.dataset.samples.left_out)
        assert [name in left_out for name in ("soft.csv", "pool", "tr00090")] == [
            False,
            directory != pool,
            directory == pool,
        ]
    assert "soft.csv" not in caplog.text
