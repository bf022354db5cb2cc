"""Several devices, simulated by two processes on the CPU."""

import json
import os
import subprocess
from collections import Counter
from functools import partial

import pandas as pd
import pytest
from helpers import BIN, ROOT

import proteinkappa as pk


def test_a_fold_per_device_equals_one_after_another_and_reports_a_workers_error(eyes, tmp_path):
    parent_id = os.getpid()

    def build_learner(dls):
        if os.getpid() != parent_id and dls.valid.items[0].id == failing_id:
            raise pk.InputError("raised in a worker")
        return pk.ordinal_learner(dls, "test_resnet", pretrained=False)

    train = partial(pk.cross_validate, eyes, folds=3, epochs=1, size=32, learner_factory=build_learner, resume=True)
    expected = pd.read_csv(train(tmp_path / "one").path / "oof.csv")
    failing_id = expected.id_code[expected.fold == 2].iloc[0]  # The second job of the first worker
    with pytest.raises(pk.InputError, match="raised in a worker"):
        train(tmp_path / "two", devices=["cpu", "cpu"])
    assert (tmp_path / "two/unfinished-run/fold-0/result.json").exists()
    pd.testing.assert_frame_equal(pd.read_csv(train(tmp_path / "two").path / "oof.csv"), expected)


def test_torchrun_shares_the_work_and_gives_every_rank_the_same_weights(cells, eyes, tmp_path):
    launcher = [BIN / "torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    command = [*launcher, ROOT / "tests/distributed_script.py", cells, eyes]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=tmp_path)
    assert (done.returncode, done.stdout.count("Wrote")) == (0, 1), done.stderr

    assert "1 of this epoch's 10 steps overflowed" in done.stderr
    run = pk.Run(tmp_path / "run")
    assert pd.read_csv(run.path / "oof.csv").Id.tolist() == pd.read_csv(cells / "train.csv").Id.tolist()
    assert [history[-1]["score"] for history in run.summary["history"]] == pytest.approx(run.summary["fold_scores"])
    expected = run.predictor.predict(cells).to_scores()
    pd.testing.assert_frame_equal(pd.read_csv(run.path / "test-scores.csv"), expected, atol=1e-5)

    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert [first.pop("test_row_count"), second.pop("test_row_count")] == [4, 3]
    assert first == second
    assert (len(first["factory"]), first["overflow"]["counts"]) == (2, [13, 83 // 2 // 4])


def test_shards_of_an_epoch_do_not_overlap(eyes):
    dl, seen = pk.ordinal_dls(eyes, size=32, bs=4).train, Counter()
    for rank in range(3):
        shard = dl.new(shard=(rank, 3))
        shard.rng.seed(0)
        seen.update(shard.get_idxs())
    assert (max(seen.values()), len(seen)) == (1, dl.n // 3 * 3)
