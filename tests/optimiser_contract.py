"""Optimiser behaviour that must be equal on fastai 2.8 and 2.9. A script, so that it runs without pytest."""

import tempfile
from functools import partial

import numpy as np
import torch
from fastai.callback.core import Callback
from fastai.optimizer import Adam

import proteinkappa as pk


def create_learner(data, **options):
    dls = pk.ordinal_dls(data, size=32, bs=16, device="cpu")
    learn = pk.ordinal_learner(dls, "test_resnet", pretrained=False, precision="fp32", **options)
    learn.logger = lambda _: None
    return learn.remove_cb(learn.progress)


def find_changed_parameters(learn, stage, cbs=()):
    before = {name: parameter.clone() for name, parameter in learn.model.named_parameters()}
    pk.fit_stages(learn, [stage], cbs=cbs)
    return {name for name, parameter in learn.model.named_parameters() if not torch.equal(parameter, before[name])}


def check_frozen_stage(data):
    for opt_func in ({}, {"opt_func": Adam}, {"opt_func": partial(torch.optim.SGD, momentum=0.9)}):
        changed = find_changed_parameters(create_learner(data, **opt_func), pk.Stage(1, "flat", frozen=True))
        assert {"head.1.weight", "body.bn1.weight", "body.bn1.bias"} <= changed
        assert not any("conv1.0" in name or name.endswith(("conv1.weight", "conv2.weight")) for name in changed)


def check_weight_decay(data):
    def zero_gradients(learn):
        for parameter in learn.model.parameters():
            parameter.grad.zero_()

    learn = create_learner(data, wd=0.1)
    changed = find_changed_parameters(learn, pk.Stage(1, "flat"), [Callback(before_step=zero_gradients)])
    assert changed == {name for name, parameter in learn.model.named_parameters() if parameter.ndim > 1}


def check_schedule(data):
    """A stage sets the learning rates and momenta of fastai's own `fit_one_cycle`."""
    schedules = [], []
    recorders = [
        Callback(
            before_step=lambda learn, steps=steps: steps.append([(g["lr"], g["mom"]) for g in learn.opt.param_groups])
        )
        for steps in schedules
    ]
    learn = create_learner(data, lr=1e-3, spread=(0.1, 0.5, 1))
    pk.fit_stages(learn, [pk.Stage(2)], cbs=recorders[:1])
    learn.fit_one_cycle(2, cbs=recorders[1])
    np.testing.assert_allclose(*schedules, rtol=1e-3)
    np.testing.assert_allclose(schedules[0][0], [(4e-6, 0.95), (2e-5, 0.95), (4e-5, 0.95)], rtol=1e-3)


def check_resume(data, directory):
    options = {"arch": "test_resnet", "pretrained": False, "size": 32, "epochs": 3, "devices": ["cpu"]}
    uninterrupted = pk.train(data, f"{directory}/uninterrupted", **options)
    save = torch.save

    def save_first_checkpoint_only(*arguments):
        save(*arguments)
        torch.save = interrupt

    def interrupt(*_):
        raise KeyboardInterrupt

    try:
        torch.save = save_first_checkpoint_only
        pk.train(data, f"{directory}/resumed", **options)
        raise AssertionError("training was not interrupted")
    except KeyboardInterrupt:
        torch.save = save
    resumed = pk.train(data, f"{directory}/resumed", resume=True, **options)
    assert (resumed.path / "oof.csv").read_text() == (uninterrupted.path / "oof.csv").read_text()


def check_optimiser_contract():
    with tempfile.TemporaryDirectory() as directory:
        data = pk.make_graded(f"{directory}/data", 72, 1, size=32)
        check_frozen_stage(data)
        check_weight_decay(data)
        check_schedule(data)
        check_resume(data, directory)


if __name__ == "__main__":
    check_optimiser_contract()
