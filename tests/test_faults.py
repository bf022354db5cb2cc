"""After a kill, a full disk or a concurrent process, earlier results are intact and the next run is correct."""

import errno
import itertools
import os
import shutil
import signal
import sys
import tempfile
from contextlib import redirect_stderr, suppress
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
from helpers import ROOT, TINY, TINY_FLAGS, run_in_fork, snapshot, start, write_image
from torch import nn

import proteinkappa as pk
from proteinkappa.cli.main import main
from proteinkappa.datasets.image_specs import create_image_spec
from proteinkappa.images.cache import ImageStore
from proteinkappa.images.reading import ImageSpec
from proteinkappa.runs import results
from proteinkappa.runs.run_directory import RunDirectory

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
    files = snapshot(Path(run)).items()
    files = [(name, data) for name, data in files if name.stem != "samples"]  # It has the location of the data
    return {name: data for name, data in files if name.suffix in (".safetensors", ".csv") and str(name)[0] != "."}


def test_a_repeatedly_killed_run_equals_an_uninterrupted_one(own_eyes, tmp_path, cli):
    uninterrupted = pk.train(own_eyes, tmp_path / "uninterrupted", **TINY, **OPTIONS)
    arguments = ["train", own_eyes, "--out", tmp_path / "run", "--cache-dir", tmp_path / "cache", *FLAGS]
    run_until_killed(".shard", 1, *arguments)
    assert list((tmp_path / "cache").rglob("*.partial"))
    run_until_killed("checkpoint.pt", 3, *arguments)
    assert not list((tmp_path / "cache").rglob("*.partial"))
    assert "--resume" in cli(*arguments)[2]
    assert "epochs" in cli(*arguments, "--resume", "--epochs=4")[2]
    assert "from epoch 3" in run_until_killed("result.json", 1, *arguments, "--resume")
    assert "Fold 2" in run_until_killed("submission.csv", 2, *arguments, "--resume")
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


def blend_until_step(run, runs, step, error):
    """Replace `run` with a blend. At rename number `step`, raise `error`, or else end the process."""
    steps = itertools.count()

    def interrupt(event, paths):
        if event == "os.rename" and str(paths[0]).startswith(str(run)) and next(steps) == step:
            raise error or os._exit(9)

    sys.addaudithook(interrupt)
    results.render_report = lambda _: ""
    with suppress(OSError):
        pk.blend(runs, run, overwrite=True)
        os._exit(0)
    os._exit(9)


@pytest.mark.parametrize("error", [None, OSError(errno.ENOSPC, "No space left on device")], ids=["kill", "full-disk"])
def test_an_interrupted_overwrite_leaves_the_old_or_the_new_run_whole(tmp_path, error):
    runs, outcomes = [ROOT / "tests/fixtures/format-1/runs" / name for name in ("first", "second")], []
    versions = [read_results(runs[0]), read_results(pk.blend(runs, tmp_path / "new").path)]
    for step in itertools.count(1, 4):
        run = shutil.copytree(runs[0], tmp_path / str(step))
        exit_code = run_in_fork(blend_until_step, run, runs, step, error)
        is_new = "runs" in pk.Run(run).summary["settings"]
        assert read_results(run) == versions[is_new]
        outcomes.append(is_new)
        if exit_code == 0 and is_new:
            break
    assert outcomes == sorted(outcomes)
    assert min(outcomes.count(False), outcomes.count(True)) >= 3


def test_resuming_a_finished_run_predicts_added_test_images(own_eyes, eyes_run, tmp_path):
    run = shutil.copytree(eyes_run.path, tmp_path / "run")
    (own_eyes / "sample_submission.csv").unlink()
    for number in (7, 8):
        shutil.copy(own_eyes / f"train_images/tr0000{number}.png", own_eyes / f"test_images/te0000{number}.png")
    resumed = pk.train(own_eyes, run, resume=True, epochs=2, **TINY)
    expected = eyes_run.predictor.predict(own_eyes)
    assert len(expected) == 9
    assert pd.read_csv(run / "submission.csv").to_csv() == expected.to_submission().to_csv()
    np.testing.assert_allclose(pd.read_csv(run / "test-scores.csv").score, expected.scores, atol=1e-6)
    assert (resumed.score, snapshot(run / "predictor")) == (eyes_run.score, snapshot(eyes_run.path / "predictor"))
    (run / "submission.csv").write_text("edited")
    (own_eyes / "test_images/te00008.png").unlink()
    with pytest.raises(pk.InputError, match=r"submission\.csv exists and is not an earlier result"):
        pk.train(own_eyes, run, resume=True, epochs=2, **TINY)


class FunctionalDropout(nn.Linear):
    def forward(self, images):
        return super().forward(nn.functional.dropout(images.mean((2, 3)), self.get_probability(), self.training))


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"probability": 0.9}, "digest of the operations"),
        ({"clip": 5}, "callback settings"),
        ({"train_bn": False}, "optimiser"),
    ],
)
def test_a_changed_factory_is_not_resumed(eyes, tmp_path, change, name):
    def build_learner(dls, probability=0.1, **options):
        model = FunctionalDropout(3, 1)
        model.get_probability = lambda: probability
        return pk.ordinal_learner(dls, model, **options)

    train = partial(pk.train, eyes, tmp_path, size=32, epochs=2, resume=True)
    assert not train(learner_factory=partial(build_learner), max_hours=1e-6).summary["complete"]
    with pytest.raises(pk.InputError, match=f"the learner's {name}"):
        train(learner_factory=partial(build_learner, **change))
    assert train(learner_factory=partial(build_learner)).summary["complete"]


def test_a_changed_file_of_an_ome_set_is_decoded_again(tmp_path):
    references = "".join(
        f'<TiffData FirstC="{index}" PlaneCount="1"><UUID FileName="{index}.tif">urn:uuid:{index}</UUID></TiffData>'
        for index in range(2)
    )

    def write_channel(index, value):
        description = (
            f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:{index}">'
            '<Image><Pixels DimensionOrder="XYCZT" Type="uint8" SizeX="8" SizeY="8" SizeC="2" SizeZ="1" SizeT="1">'
            f"{references}</Pixels></Image></OME>"
        )
        tifffile.imwrite(
            tmp_path / f"{index}.tif", np.full((8, 8), value, "u1"), description=description, metadata=None
        )

    write_channel(0, 10)
    for value in (20, 30):
        write_channel(1, value)
        store = ImageStore(ImageSpec(8, 2), cache_dir=tmp_path / "cache")
        store.fill([str(tmp_path / "0.tif")])
        assert store.get(str(tmp_path / "0.tif"))[:, 0, 0].tolist() == [10, value]
    assert len(list((tmp_path / "cache").rglob("*.shard"))) == 2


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
        assert "No space left" in cli("predict", run, eyes, "--out", run / "submission.csv", "--overwrite")[2]
    assert snapshot(run) == before
    monkeypatch.setattr(shutil, "disk_usage", lambda _: type("Usage", (), {"free": 1000}))
    status, _, errors = cli(*arguments)
    assert (status, "decoded on demand" in errors) == (0, True)
    assert read_results(run) == read_results(eyes_run.path)


def test_the_cache_is_not_used_when_stale_or_truncated(own_eyes, tmp_path):
    samples = pk.load_samples(own_eyes)

    def read_pixels():
        store = ImageStore(create_image_spec(samples, 32), cache_dir=tmp_path / "cache")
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
