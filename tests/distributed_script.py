"""Run by each of two ranks: `distributed_script.py CELLS EYES`. It writes what it saw to `RANK.json`."""

import json
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from fastai.vision.all import vision_learner
from helpers import TINY_FLAGS, plant_overflow

import proteinkappa as pk
from proteinkappa.cli.main import main
from proteinkappa.inference.torch_member import TorchMember
from proteinkappa.runs import fold_training, results
from proteinkappa.training.distributed import create_distributed_callbacks, run_on_rank_zero

TIMEOUT_SECONDS = 4


def sum_weights(model):
    return [each.double().sum().item() for each in model.state_dict().values()]


def train_with_slow_report(cells):
    """Rank 0 takes longer over the report than the default group waits. Return this rank's predicted row count."""
    results.render_report = lambda _: time.sleep(TIMEOUT_SECONDS + 1) or ""
    row_counts, predict_batch = [], TorchMember.predict_batch

    def count_rows(member, pixels, *arguments):
        row_counts.append(len(pixels[member.spec]))
        return predict_batch(member, pixels, *arguments)

    TorchMember.predict_batch = count_rows
    flags = "--folds 2 --recipe reference --epochs 2 --bs 8 --tta none --rule fixed --precision fp32 --max-hours 1"
    assert main(["train", cells, "--out", "run", *flags.split(), *TINY_FLAGS]) == 0
    results.render_report = lambda _: ""
    return row_counts[-1]


def train_frozen_factory(eyes):
    """Return each model's final weights. The factory's backbone starts frozen, and the refit has no validation."""

    def build_learner(dls):
        learn = vision_learner(dls, "test_resnet", pretrained=False, lin_ftrs=[8])
        learn.freeze()
        return learn

    weights, save_fold = [], fold_training._save_fold
    fold_training._save_fold = lambda job, learn, result: (
        weights.append(sum_weights(learn.model)) or save_fold(job, learn, result)
    )
    pk.train(eyes, "factory", learner_factory=build_learner, size=32, epochs=1, bs=8, refit=True)
    return weights


def train_with_overflow_in_one_rank(eyes):
    dls = pk.ordinal_dls(eyes, size=32, bs=4, valid_ids=[f"tr{row:05}" for row in range(13)])
    learn = pk.ordinal_learner(dls, "test_resnet", pretrained=False, precision="fp16")
    pk.fit_stages(
        learn, [pk.Stage(1)], seed=0, cbs=[*create_distributed_callbacks(), plant_overflow(dist.get_rank(), 3)]
    )
    counts = [int(learn.metrics[0].confusion.sum()), len(learn.recorder.lrs)]
    return {"counts": counts, "loss_scale": learn.training_step.loss_scale.item(), "weights": sum_weights(learn.model)}


if __name__ == "__main__":
    dist.init_process_group("gloo")
    run_on_rank_zero(lambda: None)
    torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=TIMEOUT_SECONDS))
    seen = {
        "test_row_count": train_with_slow_report(sys.argv[1]),
        "factory": train_frozen_factory(sys.argv[2]),
        "overflow": train_with_overflow_in_one_rank(sys.argv[2]),
    }
    Path(f"{os.environ['RANK']}.json").write_text(json.dumps(seen, allow_nan=False))
