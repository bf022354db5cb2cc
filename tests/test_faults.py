"""After a kill, a full disk or a concurrent process, earlier results are intact and the next run is correct."""

import errno
import itertools
import os
import shutil
import signal
import sys
import tempfile
from contextlib import redirect_stderr
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import TINY, TINY_FLAGS, run_in_fork, snapshot, start, write_image

import proteinkappa as pk
from proteinkappa.cli.main import main
from proteinkappa.images.cache import ImageStore
from proteinkappa.images.reading import ImageSpec
from proteinkappa.runs.run_directory import RunDirectory

pytestmark = pytest.mark.usefixtures("skip_report")

OPTIONS = {"epochs": 3, "folds": 2, "average": 0.9, "mixup": 0.4, "dropout": 0.1}
FLAGS = [*TINY_FLAGS, *(f"--{name}={value}" for name, value in OPTIONS.items())]


def kill_before_rename(suffix, count, arguments, log_path):
    """Run the command line, and send this process SIGKILL just before rename number `count` to a `suffix` file."""
    rename_numbers = itertools.count(1)

    def kill(event, paths):
        if event == "os.rename" and str(paths[1]).endswith(suffix) and next(rename_numbers) == count:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(kill)
    with open(log_path, "w", buffering=1) as log_file, redirect_stderr(log_file):
        main(arguments)


def run_until_killed(suffix, count, *arguments):
    with tempfile.NamedTemporaryFile("r") as log_file:
        exit_code = run_in_fork(kill_before_rename, suffix, count, list(map(str, arguments)), log_file.name)
        errors = log_file.read()
    assert exit_code == -signal.SIGKILL, errors
    return errors


def read_results(run):
    return {name: data for name, data in snapshot(Path(run)).items() if name.suffix in (".safetensors", ".csv")}


def test_a_repeatedly_killed_run_equals_an_uninterrupted_one(own_eyes, tmp_path, cli):
    uninterrupted = pk.train(own_eyes, tmp_path / "uninterrupted", **TINY, **OPTIONS)
    arguments = ["train", own_eyes, "--out", tmp_path / "run", "--cache-dir", tmp_path / "cache", *FLAGS]
    run_until_killed(".shard", 1, *arguments)
    run_until_killed("checkpoint.pt", 3, *arguments)
    assert "--resume" in cli(*arguments)[2]
    assert "epochs" in cli(*arguments, "--resume", "--epochs=4")[2]
    assert "from epoch 3" in run_until_killed("result.json", 1, *arguments, "--resume")
    assert "Fold 2" in run_until_killed("submission.csv", 1, *arguments, "--resume")
    assert not (tmp_path / "run/summary.json").exists()
    arguments[1] = shutil.copytree(own_eyes, tmp_path / "moved")
    assert cli(*arguments, "--resume")[0] == 0
    assert read_results(tmp_path / "run") == read_results(uninterrupted.path)
    assert not list((tmp_path / "run").rglob("*.partial"))


def test_ctrl_c_exits_without_a_traceback(eyes, tmp_path):
    process = start(
        "train",
        eyes,
        "--out",
        tmp_path,
        "--epochs",
        5000,
        *TINY_FLAGS,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    next(line for line in process.stderr if "epoch 1" in line)
    process.send_signal(signal.SIGINT)
    _, errors = process.communicate(timeout=60)
    assert (process.returncode, "Traceback" in errors, "--resume" in errors) == (130, False, True)


def test_a_kill_while_saving_over_a_predictor_keeps_the_old_one(eyes, eyes_run, tmp_path):
    run = shutil.copytree(eyes_run.path, tmp_path / "run")
    run_until_killed("predictor.json", 1, "train", eyes, "--out", run, "--overwrite", "--epochs", 1, *TINY_FLAGS)
    np.testing.assert_array_equal(pk.load_predictor(run).predict(eyes).scores, eyes_run.predictor.predict(eyes).scores)


def test_max_hours_leaves_a_predictor_and_can_be_resumed(eyes, tmp_path):
    stopped = pk.train(eyes, tmp_path / "run", max_hours=1e-6, **TINY, **OPTIONS)
    assert not stopped.summary["complete"]
    assert "Stopped for time" in repr(stopped)
    assert len(stopped.predictor.predict(eyes)) == len(pd.read_csv(stopped.path / "submission.csv")) == 7
    resumed = pk.train(eyes, stopped.path, resume=True, max_hours=1, **TINY, **OPTIONS)
    assert resumed.summary["complete"]
    assert read_results(resumed.path) == read_results(
        pk.train(eyes, tmp_path / "uninterrupted", **TINY, **OPTIONS).path
    )


@pytest.mark.parametrize("change", ["image", "label"])
def test_changed_data_is_not_resumed(own_eyes, tmp_path, change):
    pk.train(own_eyes, tmp_path / "run", max_hours=1e-6, **TINY)
    if change == "image":
        write_image(own_eyes / "train_images/tr00003.png", np.full((48, 48, 3), 99, np.uint8))
    else:
        frame = pd.read_csv(own_eyes / "train.csv")
        frame.assign(diagnosis=frame.diagnosis[::-1].to_numpy()).to_csv(own_eyes / "train.csv", index=False)
    with pytest.raises(pk.InputError, match="the data"):
        pk.train(own_eyes, tmp_path / "run", resume=True, **TINY)


def test_a_finished_or_locked_run_is_not_modified(eyes, eyes_run, tmp_path, cli):
    run = shutil.copytree(eyes_run.path, tmp_path / "run")
    before, arguments = snapshot(run), ["train", eyes, "--out", run, "--epochs", 2, *TINY_FLAGS]
    assert "already holds a finished run" in cli(*arguments)[2]
    assert cli(*arguments, "--resume")[0] == 0
    assert cli(*arguments, "--overwrite", "--weights", "nowhere")[0] == 1
    with RunDirectory(run).locked():
        assert "Another run" in cli(*arguments, "--overwrite")[2]
    assert cli(*arguments, "--resume")[0] == 0
    assert snapshot(run) == before


def test_a_full_disk_keeps_earlier_results(eyes, eyes_run, tmp_path, cli, monkeypatch):
    def raise_no_space(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    run = shutil.copytree(eyes_run.path, tmp_path / "run")
    before, arguments = (
        snapshot(run),
        ["train", eyes, "--out", run, "--overwrite", "--epochs", 2, "--cache-dir", tmp_path / "cache", *TINY_FLAGS],
    )
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_no_space)
        status, _, errors = cli(*arguments)
        assert (status, "decoded on demand" in errors, "Error: [Errno 28] No space left" in errors) == (1, True, True)
        assert cli("predict", run, eyes, "--out", run / "submission.csv")[0] == 1
    assert snapshot(run) == before
    monkeypatch.setattr(shutil, "disk_usage", lambda _: type("Usage", (), {"free": 1000}))
    assert "decoded on demand" in cli(*arguments)[2]
    assert read_results(run) == read_results(eyes_run.path)


def test_the_cache_is_not_used_when_stale_or_truncated(own_eyes, tmp_path):
    samples = pk.load_samples(own_eyes)

    def read_pixels():
        store = ImageStore(samples.spec(32), cache_dir=tmp_path / "cache")
        store.fill(samples.files)
        return store.gather(samples.files)

    first, path = read_pixels(), Path(samples.files[0])
    times = path.stat()
    path.write_bytes(Path(samples.files[1]).read_bytes().ljust(times.st_size))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    first[0] = first[1]
    np.testing.assert_array_equal(read_pixels(), first)
    for length in (5000, 100, 0):
        for shard in (tmp_path / "cache").rglob("*.shard"):
            os.truncate(shard, min(length, shard.stat().st_size))
        np.testing.assert_array_equal(read_pixels(), first)


def test_two_processes_share_a_cache_which_clears_only_its_own(eyes, tmp_path, cli, monkeypatch):
    processes = [start("audit", eyes, "--json", "--cache-dir", tmp_path) for _ in range(2)]
    first, second = (process.communicate()[0] for process in processes)
    monkeypatch.setattr(ImageSpec, "load", None)  # A third must decode nothing
    assert first == second == cli("audit", eyes, "--json", "--cache-dir", tmp_path)[1]
    user_file = next(tmp_path.iterdir()) / "notes.shard"
    user_file.write_text("user_file")
    assert "px-3ch" in cli("cache", "--cache-dir", tmp_path)[1]
    cli("cache", "--clear", "--cache-dir", tmp_path)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [user_file]
