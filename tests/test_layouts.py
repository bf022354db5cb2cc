"""Unusual layouts, from loading to a submission that matches the sample."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
from data_builders import write_images
from helpers import TINY, TINY_FLAGS, snapshot

import proteinkappa as pk


def test_directory_per_grade(own_eyes, tmp_path, cli):
    order = ["No DR", "Mild", "Moderate", "Severe", "Proliferative"]
    for id, grade in pd.read_csv(own_eyes / "train.csv").itertuples(index=False):
        (own_eyes / "train" / order[grade]).mkdir(parents=True, exist_ok=True)
        (own_eyes / f"train_images/{id}.png").rename(own_eyes / "train" / order[grade] / f"{id}.png")
    (own_eyes / "train.csv").unlink()
    (own_eyes / "train_images").rmdir()
    assert "--grades" in cli("audit", own_eyes)[2]
    assert (
        cli("train", own_eyes, "--out", tmp_path / "run", "--grades", ",".join(order), "--epochs", 1, *TINY_FLAGS)[0]
        == 0
    )
    assert set(pd.read_csv(tmp_path / "run/submission.csv").diagnosis) <= set(order)


def test_equal_names_in_two_grade_directories_are_two_samples(eyes, tmp_path):
    for grade in "01":
        (tmp_path / grade).mkdir()
        shutil.copy(eyes / f"train_images/tr0000{grade}.png", tmp_path / grade / "a.png")
    samples = pk.load_samples(tmp_path)
    assert (samples.ids, samples.targets.tolist()) == (["0/a", "1/a"], [0, 1])


def test_column_per_class_in_table_and_submission(own_cells, tmp_path):
    frame = pd.read_csv(own_cells / "train.csv", index_col="Id").Target.str.get_dummies(" ")
    frame.to_csv(own_cells / "train.csv")
    sample = pd.read_csv(own_cells / "sample_submission.csv")[["Id"]].assign(**dict.fromkeys(frame.columns[::-1], 0))
    sample.to_csv(own_cells / "sample_submission.csv", index=False)
    run = pk.train(own_cells, tmp_path / "run", epochs=1, **TINY)
    written = pd.read_csv(run.path / "submission.csv")
    assert list(written) == list(sample)
    np.testing.assert_array_equal(written[frame.columns], run.predictor.predict(own_cells).decisions)


def test_one_tiff_per_sample_trains_as_channel_files_do(own_cells, tmp_path, cells_run):
    for directory in ("train", "test"):
        for red in list((own_cells / directory).glob("*_red.png")):
            files = [red.with_name(red.name.replace("red", name)) for name in ("red", "green", "blue", "yellow")]
            planes = (pk.read_image(files) * 255).round().astype(np.uint8)
            tifffile.imwrite(
                red.with_name(red.name.replace("_red.png", ".tif")), planes, imagej=True, metadata={"axes": "CYX"}
            )
            for file in files:
                file.unlink()
    run = pk.train(own_cells, tmp_path / "run", epochs=2, **TINY)
    assert (run.path / "test-scores.csv").read_text() == (cells_run.path / "test-scores.csv").read_text()


def test_unconventional_table_needs_only_label_column(own_eyes):
    frame = pd.read_csv(own_eyes / "train.csv")
    lines = [f"{id},{grade},{grade // 2},,,\r\n" for id, grade in frame.itertuples(index=False)]
    (own_eyes / "train.csv").unlink()
    (own_eyes / "a. Training Labels.csv").write_text(
        "Image name,Retinopathy grade,Risk of edema ,,,\r\n" + "".join(lines), newline=""
    )
    (own_eyes / "train_images").rename(own_eyes / "images")
    assert pk.load_samples(own_eyes, label_column="retinopathy grade").targets.tolist() == frame.diagnosis.tolist()


@pytest.mark.parametrize("suffix", ["", ".png"])
@pytest.mark.parametrize("separator", ",;\t")
def test_the_sample_gives_header_ids_and_order(own_eyes, eyes_run, tmp_path, separator, suffix):
    ids = [f"te0000{number}{suffix}" for number in (3, 0, 6, 1, 5, 2, 4)]
    (own_eyes / "sample_submission.csv").write_text(
        f"\ufeffSample\n\nImage{separator}Level\n" + "".join(f"{id}{separator}0\n" for id in ids)
    )
    (own_eyes / "test.csv").write_text("Test list\n\nid_code\n" + "\n".join(sorted(ids)))
    written = pd.read_csv(eyes_run.predictor.predict(own_eyes).write_submission(tmp_path / "out.csv"))
    expected = pd.read_csv(eyes_run.path / "submission.csv", index_col=0).diagnosis
    assert (list(written), written.Image.tolist()) == (["Image", "Level"], ids)
    assert written.Level.tolist() == [expected[id[:7]] for id in ids]


def test_predict_needs_only_test_images(cells, cells_run, tmp_path, cli):
    shutil.copytree(cells / "test", tmp_path / "unlabelled")
    assert cli("predict", cells_run.path, tmp_path / "unlabelled", "--out", tmp_path / "out.csv")[0] == 0
    written = pd.read_csv(tmp_path / "out.csv")
    assert written.equals(pd.read_csv(cells_run.path / "submission.csv")[::-1].reset_index(drop=True))
    assert written.Predicted.notna().all()


def test_missing_test_images_are_named_and_the_output_is_kept(own_eyes, eyes_run, tmp_path, cli):
    for number in (2, 5):
        (own_eyes / f"test_images/te0000{number}.png").unlink()
    shutil.copy(eyes_run.path / "submission.csv", tmp_path / "out.csv")
    status, _, errors = cli("predict", eyes_run.path, own_eyes, "--out", tmp_path / "out.csv", "--overwrite")
    assert status == 1
    assert "te00002" in errors
    assert "te00005" in errors
    assert (tmp_path / "out.csv").read_text() == (eyes_run.path / "submission.csv").read_text()


def test_nothing_is_written_beside_the_data(own_eyes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = snapshot(own_eyes)
    pk.train(own_eyes, "run", epochs=1, **TINY)
    learn = pk.ordinal_learner(pk.ordinal_dls(own_eyes, size=32), "test_resnet", pretrained=False)
    learn.lr_find(num_it=20, show_plot=False, suggest_funcs=None)
    learn.export()
    assert snapshot(own_eyes) == before


def test_channel_number_and_name_in_one_file_name(tmp_path):
    channels = {1: "DAPI", 2: "GFP"}
    names = [f"{well}_01_{number}_1_{name}_001.tif" for well in ("A1", "B2") for number, name in channels.items()]
    write_images(tmp_path, [f"{label}/{name}" for label in ("control", "treated") for name in names])
    assert [Path(file).name for file in pk.load_samples(tmp_path).files[0]] == names[:2]


@pytest.mark.parametrize("ending", ["mask", "Overlay", "seg"])
def test_block_leaves_out_a_mask_beside_channel_files(tmp_path, ending):
    write_images(tmp_path, [f"s{row}_{name}.png" for row in range(6) for name in ("DAPI", "GFP", ending)])
    reader = pk.RGBYBlock(16).type_tfms[0]
    reader.setup([tmp_path / f"s{row}" for row in range(6)])
    assert (reader.layout.channels, reader(tmp_path / "s1").shape) == (("DAPI", "GFP"), (2, 16, 16))
