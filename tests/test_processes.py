"""Several devices, simulated by two processes on the CPU."""

import subprocess
from collections import Counter

import pandas as pd
import pytest
from helpers import BIN, TINY, TINY_FLAGS

import proteinkappa as pk


def torchrun(*arguments, **options):
    command = [
        BIN / "torchrun",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        "2",
        *map(str, arguments),
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr
    return done


def test_a_fold_per_device_equals_one_after_another(eyes, tmp_path):
    runs = [
        pk.cross_validate(eyes, tmp_path / str(count), 3, epochs=1, devices=["cpu"] * count, **TINY) for count in (1, 2)
    ]
    assert (runs[0].path / "oof.csv").read_text() == (runs[1].path / "oof.csv").read_text()
    with pytest.raises(pk.InputError, match="no weights file"):
        pk.cross_validate(eyes, tmp_path / "bad", 2, devices=["cpu", "cpu"], weights="nowhere")


def test_torchrun_scores_each_row_once_and_writes_once(cells, tmp_path):
    flags = [
        "--folds",
        3,
        "--recipe",
        "reference",
        "--epochs",
        2,
        "--bs",
        8,
        "--tta",
        "none",
        "--rule",
        "fixed",
        "--precision",
        "fp32",
        "--max-hours",
        1,
    ]
    done = torchrun("--no-python", BIN / "proteinkappa", "train", cells, "--out", tmp_path, *flags, *TINY_FLAGS)
    assert done.stdout.count("Wrote") == 1
    assert pd.read_csv(tmp_path / "oof.csv").Id.tolist() == pd.read_csv(cells / "train.csv").Id.tolist()
    summary = pk.Run(tmp_path).summary
    assert [history[-1]["score"] for history in summary["history"]] == pytest.approx(summary["fold_scores"])


def test_processes_share_one_model_and_count_each_row_once(eyes, tmp_path):
    (tmp_path / "script.py").write_text(f"""
import os, pathlib, torch, proteinkappa as pk
from proteinkappa.training.distributed import create_distributed_callbacks, join_process_group
join_process_group()
dls = pk.ordinal_dls({str(eyes)!r}, size=32, bs=4, valid_ids=[f"tr{{row:05}}" for row in range(13)])
learn = pk.ordinal_learner(dls, "test_resnet", pretrained=False)
pk.fit_stages(learn, [pk.Stage(1)], seed=0, cbs=create_distributed_callbacks())
weights = sum(weight.sum().item() for weight in learn.model.parameters())
rows = learn.metrics[0].confusion.sum()
pathlib.Path(os.environ["RANK"]).write_text(f"{{rows}} {{len(learn.recorder.lrs)}} {{weights}}")
""")
    torchrun("script.py", cwd=tmp_path)
    assert (tmp_path / "0").read_text() == (tmp_path / "1").read_text()
    assert (tmp_path / "0").read_text().split()[:2] == ["13", str(83 // 2 // 4)]


def test_shards_of_an_epoch_do_not_overlap(eyes):
    dl, seen = pk.ordinal_dls(eyes, size=32, bs=4).train, Counter()
    for rank in range(3):
        shard = dl.new(shard=(rank, 3))
        shard.rng.seed(0)
        seen.update(shard.get_idxs())
    assert (max(seen.values()), len(seen)) == (1, dl.n // 3 * 3)
