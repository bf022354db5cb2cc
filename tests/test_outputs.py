"""No output replaces a file of another kind, and an unreadable image does not cost the submission."""

import errno
import json
import os
import shutil
import stat

import pandas as pd
import pytest
from helpers import ROOT, TINY_FLAGS, snapshot

import proteinkappa as pk
from proteinkappa.runs.run_directory import RunDirectory

RUNS = ROOT / "tests/fixtures/format-1/runs"


@pytest.fixture
def workspace(own_eyes, tmp_path, monkeypatch):
    """The working directory, with eyes/, run/ and copies of the label table."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(RUNS / "first", "run")
    for path in ("eyes/mine.csv", "mine.csv", "submission-notes.csv"):
        shutil.copy("eyes/train.csv", path)
    (tmp_path / "notes.txt").write_text("text")
    (tmp_path / "link.csv").symlink_to("eyes/train.csv")
    return tmp_path


@pytest.mark.parametrize(
    "arguments",
    [
        "eyes --out eyes/train.csv",
        "eyes --out eyes/sample_submission.csv",
        "eyes --out mine.csv",
        "eyes --out submission-notes.csv",
        "eyes --out link.csv",
        "eyes --out notes.txt",
        "eyes --out notes.txt/a.csv",
        "eyes --out eyes",
        "eyes --out eyes/test_images/te00000.png",
        "eyes/train_images --out eyes/mine.csv",
        "eyes/mine.csv --out eyes/mine.csv",
        "eyes --out run/oof.csv",
        "eyes --out run/submission.csv",
        "eyes --out run/predictor/predictor.json",
        "eyes --scores run/test-scores.csv",
        "eyes --scores mine.csv",
        "eyes --details mine.csv",
        "eyes --out a.csv --scores ./a.csv",
    ],
)
def test_predict_refuses_before_writing_anything(workspace, cli, arguments):
    before = snapshot(workspace)
    status, _, errors = cli("predict", "run", *arguments.split())
    assert (status, arguments.split("/")[-1].split()[-1] in errors) == (1, True)
    assert snapshot(workspace) == before


def test_python_uses_the_same_check(workspace):
    predictor = pk.load_predictor("run")
    predictions = predictor.predict("eyes")
    predictions.write_submission("a.csv")
    predictions.write_scores("b.csv")
    (workspace / "other").mkdir()
    (workspace / "other/predictor.json").write_text('{"model": "theirs"}')
    before = snapshot(workspace)
    for write, path in [
        (predictions.write_submission, "eyes/train.csv"),
        (predictions.write_submission, "b.csv"),
        (predictions.write_scores, "a.csv"),
        (predictions.write_scores, "run/test-scores.csv"),
        (predictor.save, "other"),
        (predictor.save, "notes.txt"),
    ]:
        with pytest.raises(pk.InputError, match=path):
            write(path)
    assert snapshot(workspace) == before


def test_earlier_outputs_are_replaced(workspace, cli, monkeypatch):
    flags = ["--out", "eyes/a.csv", "--scores", "b.csv", "--details", "c.csv"]
    for data, row_count in [("eyes", 7), (RUNS / "test_images", 3), ("eyes", 7)]:
        assert cli("predict", "run", data, *flags)[0] == 0
        assert [len(pd.read_csv(path)) for path in flags[1::2]] == [row_count] * 3
    pk.clear_cache()
    (workspace / "empty.csv").touch()
    assert cli("predict", "run", "eyes", "--out", "eyes/a.csv", "--scores", "empty.csv")[0] == 0


def test_a_table_with_a_submissions_header_and_ids_is_replaced_only_with_overwrite(workspace, cli):
    assert cli("predict", "run", "eyes", "--out", "edited.csv")[0] == 0
    expected = (workspace / "edited.csv").read_text()
    for name in ("edited.csv", "reader_2.csv"):
        pd.read_csv("edited.csv").assign(diagnosis=9).to_csv(name, index=False)
        status, _, errors = cli("predict", "run", "eyes", "--out", name)
        assert (status, "--overwrite" in errors, set(pd.read_csv(name).diagnosis)) == (1, True, {9})
    assert cli("predict", "run", "eyes", "--out", "reader_2.csv", "--overwrite")[0] == 0
    assert (workspace / "reader_2.csv").read_text() == expected


def test_an_evaluation_keeps_an_edited_table_and_survives_a_full_disk(workspace, cli, monkeypatch):
    def write_first_figure(figure, path):
        if path.name != "scores-and-cutpoints.pdf":
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("proteinkappa.reports.evaluation_files.save_figure", lambda _, path: path.write_text("figure"))
    assert [cli("evaluate", "run", "--out", "paper")[0] for _ in range(2)] == [0, 0]
    (workspace / "paper/label-issues.csv").write_text("reviewed")
    before = snapshot(workspace)
    assert "label-issues.csv exists" in cli("evaluate", "run", "--out", "paper")[2]
    monkeypatch.setattr("proteinkappa.reports.evaluation_files.save_figure", write_first_figure)
    assert "No space left" in cli("evaluate", RUNS / "second", "--out", "paper", "--overwrite")[2]
    assert snapshot(workspace) == before


def test_a_pipe_is_written_through(workspace, cli):
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    assert cli("predict", "run", RUNS / "test_images", "--out", "pipe")[:2] == (0, "")
    with os.fdopen(reader) as stream:
        assert sorted(stream) == sorted((RUNS / "first/submission.csv").read_text().splitlines(keepends=True))
    assert stat.S_ISFIFO(os.stat("pipe").st_mode)


def test_an_unreadable_image_gets_the_most_frequent_answer(workspace, cli):
    expected = pk.load_predictor("run").predict("eyes/train_images").to_frame().set_index("id_code").predicted
    damaged = expected.index[expected != expected.mode()[0]][[0, -1]]
    for id in damaged:
        (workspace / f"eyes/train_images/{id}.png").write_bytes(b"not an image")
    status, _, errors = cli("predict", "run", "eyes/train_images")
    assert (status, "--skip-unreadable" in errors, os.path.exists("submission.csv")) == (1, True, False)

    status, output, _ = cli("predict", "run", "eyes/train_images", "--skip-unreadable", "--bs", 5)
    assert (status, all(id in output for id in damaged)) == (0, True)
    expected[damaged] = expected.mode()[0]
    assert pd.read_csv("submission.csv").diagnosis.tolist() == expected.tolist()
    predictions = pk.load_predictor("run").predict("eyes/train_images", skip_unreadable=True)
    details = pd.read_csv(predictions.write_details("details.csv"), keep_default_na=False, dtype=str)
    assert details.id_code[details.score == ""].tolist() == damaged.tolist()

    status, _, errors = cli("predict", "run", f"eyes/train_images/{damaged[0]}.png", "--skip-unreadable")
    assert (status, "1 of 1" in errors) == (1, True)


def test_a_label_table_predicts_its_images(workspace, cli):
    assert cli("predict", "run", "eyes/train.csv")[0] == 0
    assert pd.read_csv("submission.csv").id_code.tolist() == pd.read_csv("eyes/train.csv").id_code.tolist()


@pytest.mark.parametrize(
    "name", ["summary.json", "oof.csv", "report.html", "predictor", "predictor/predictor.json", "unfinished-run/a.txt"]
)
def test_overwrite_keeps_the_files_of_another_program(workspace, cli, name):
    path = workspace / "theirs" / name
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps({"experiment": "plate 7", "files": ["counts.csv", "oof.csv"]}))
    (workspace / "theirs/counts.csv").write_text("1,2")
    before = snapshot(workspace)
    for arguments in (["train", "eyes", *TINY_FLAGS], ["blend", "run", RUNS / "second"]):
        status, _, errors = cli(*arguments, "--out", "theirs", "--overwrite")
        assert (status, f"theirs/{name}" in errors) == (1, True)
    assert snapshot(workspace) == before


def test_overwrite_deletes_only_results(workspace):
    summary = pk.Run("run").summary
    summary["files"] += ["notes.txt", "../notes.txt", "submission-mixed.csv"]
    (workspace / "run/summary.json").write_text(json.dumps(summary))
    for name in ("notes.txt", "submission-mixed.csv"):
        (workspace / "run" / name).write_text("text")
    pk.blend([RUNS / "first", RUNS / "second"], "run", overwrite=True)
    assert [os.path.exists(path) for path in ("notes.txt", "run/notes.txt", "run/submission-mixed.csv")] == [1, 1, 0]
    (workspace / "run/summary.json").write_text("{")
    RunDirectory(workspace / "run").check(resume=False, overwrite=True)  # A damaged run is still a run


@pytest.mark.parametrize("out", ["eyes", "eyes/train_images", "eyes/train_images/.."])
def test_out_is_not_the_data_directory(workspace, cli, out):
    before = snapshot(workspace)
    for arguments in (["train", "eyes", *TINY_FLAGS], ["evaluate", "run", "eyes"]):
        status, _, errors = cli(*arguments, "--out", out)
        assert (status, "holds the data" in errors) == (1, True)
    assert snapshot(workspace) == before


@pytest.mark.parametrize(
    "path", ["run/predictor/predictor.json", "eyes/test_images/te00000.png", "eyes/sample_submission.csv"]
)
def test_overwrite_never_replaces_an_input(workspace, cli, path):
    before = snapshot(workspace)
    assert "is an input" in cli("predict", "run", "eyes", "--out", path, "--overwrite")[2]
    assert snapshot(workspace) == before


def test_a_predictor_saved_into_its_run_is_noted_and_hides_nothing(workspace):
    predictor = pk.load_predictor("run")
    with pytest.raises(pk.InputError, match="holds a run"):
        predictor.save("run")
    predictor.rule = pk.CutPoints([1, 2, 3, 4])
    predictor.save("run/predictor")
    assert "this is not its score" in repr(pk.Run("run"))
    assert "this is not its score" in repr(pk.evaluate_predictor("run"))
    with pytest.raises(pk.InputError, match="holds a saved predictor"):
        pk.blend([RUNS / "first", RUNS / "second"], predictor.save("model"), overwrite=True)


def test_export_needs_the_onnx_suffix(workspace, cli):
    assert cli("export", "run", "--out", "eyes/train.csv")[0] == 1
    assert (workspace / "eyes/train.csv").read_text() == (workspace / "mine.csv").read_text()
