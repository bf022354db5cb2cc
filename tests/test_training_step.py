"""The training step never makes the host wait, and recovers from running out of memory."""

from copy import deepcopy
from functools import partial
from unittest.mock import Mock

import pytest
import torch
import torch._dynamo
from fastai.callback.core import Callback
from helpers import TINY
from simulated_cuda import simulate_cuda
from torch import nn

import proteinkappa as pk
from proteinkappa.training.cuda_graphs import GraphCache


class CountWaits(Callback):
    """Record the waits from the end of each batch to the end of the next, within one pass over a loader."""

    order = 99

    def __init__(self, waits):
        self.waits, self.per_batch = waits, []

    def after_batch(self):
        if self.iter:
            self.per_batch.append(+self.waits)
        self.waits.clear()


def create_model(output_count):
    return nn.Sequential(nn.Conv2d(3, 4, 3, 4), nn.GroupNorm(1, 4), nn.Flatten(), nn.LazyLinear(output_count))


@pytest.mark.parametrize(
    ("capability", "free_bytes"), [((7, 5), 0), ((8, 0), 2**30)], ids=["fp16-streamed", "bf16-resident"]
)
def test_no_batch_waits_for_the_device(cells, capability, free_bytes):
    with simulate_cuda(capability, free_bytes) as waits:
        dls, counter = pk.rgby_dls(cells, size=32, bs=12, valid_share=0.4), CountWaits(waits)
        learn = pk.rgby_learner(dls, "test_resnet", pretrained=False, mixup=0.4, average=0.9)
        learn.fit_one_cycle(1, cbs=counter)
        assert (dls.train.rows.resident[dls.device] is not None) == bool(free_bytes)
        assert len(counter.per_batch) >= 3
        assert not any(counter.per_batch)
        waits.clear()
        next(learn.model.parameters()).sum().item()
        assert waits.total() == 1  # The simulation does detect a wait


@pytest.mark.parametrize("loss", ["mse", "kappa"])
def test_out_of_memory_gives_the_same_weights_by_accumulation(eyes, loss, caplog):
    def limit_batch_size(_, inputs):
        if len(inputs[0]) > 10:
            raise torch.OutOfMemoryError

    dls, first = pk.ordinal_dls(eyes, size=32, bs=32), create_model(1)
    first(dls.one_batch()[0].as_subclass(torch.Tensor))
    learners = [pk.ordinal_learner(dls, model, loss_func=loss, precision="fp32") for model in (first, deepcopy(first))]
    learners[1].model[0].register_forward_pre_hook(limit_batch_size)
    for learn in learners:
        pk.fit_stages(learn, [pk.Stage(2)], seed=0)
    torch.testing.assert_close(*(learn.model.state_dict() for learn in learners), atol=1e-4, rtol=0)
    assert "4 micro-batches, with gradient accumulation" in caplog.text


def test_cuda_graphs_reach_the_step_of_a_run_and_change_nothing_on_a_cpu(eyes, eyes_run, tmp_path, monkeypatch):
    cleared_caches = []
    clear = GraphCache.clear
    monkeypatch.setattr(GraphCache, "clear", lambda cache: cleared_caches.append(cache) or clear(cache))
    run = pk.train(eyes, tmp_path, epochs=2, cuda_graphs=True, **TINY)
    assert cleared_caches
    assert (run.path / "oof.csv").read_text() == (eyes_run.path / "oof.csv").read_text()
    assert pk.train(eyes, tmp_path, epochs=2, resume=True, **TINY).summary["complete"]


def test_out_of_memory_in_a_recording_disables_graphs_and_keeps_the_batch_whole(eyes, monkeypatch, caplog):
    monkeypatch.setattr("proteinkappa.training.cuda_graphs._Recording", Mock(side_effect=torch.OutOfMemoryError))
    with simulate_cuda((7, 5), 2**30):
        dls = pk.ordinal_dls(eyes, size=32, bs=24)
        learn = pk.ordinal_learner(dls, "test_resnet", pretrained=False, cuda_graphs=True)
        learn.fit(1)
    assert caplog.text.count("continues without `cuda_graphs`") == learn.training_step.part_count == 1


def test_splitting_a_batch_restores_a_models_own_forward(eyes):
    learn = pk.ordinal_learner(pk.ordinal_dls(eyes, size=32), "test_resnet", pretrained=False)
    learn.model.forward = forward = partial(learn.model.forward)  # As `torch.compile` does
    learn.training_step.part_count = 2
    learn.fit(1)
    assert learn.model.forward is forward


def test_a_spread_of_zero_freezes_the_early_layers(eyes):
    learn = pk.ordinal_learner(pk.ordinal_dls(eyes, size=32), "test_resnet", pretrained=False, spread=(0, 1, 3))
    learn.fine_tune(1)
    assert (learn.model.body.bn1.weight.requires_grad, len(learn.opt.param_groups)) == (False, 2)
