"""Training survives fp16 overflows, runs on the model's device, and takes any timm backbone."""

import gc
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from fastai.vision import all as fastai
from helpers import TINY, plant_overflow
from simulated_cuda import simulate_cuda

import proteinkappa as pk
from proteinkappa.images.reading import ImageSpec
from proteinkappa.models.devices import select_device
from proteinkappa.runs import fold_training


def create_learner(dls, **options):
    create = pk.ordinal_learner if dls.train_ds.labels.task == "ordinal" else pk.rgby_learner
    return create(dls, "test_resnet", pretrained=False, precision="fp16", **options)


@pytest.mark.parametrize("opt_func", [None, torch.optim.SGD])
def test_an_overflowing_step_changes_nothing(eyes, opt_func, caplog):
    def record_state(callback):
        states.append([each.clone() for each in callback.model.state_dict().values()])

    states, record = [], fastai.Callback(after_batch=record_state)
    learn = create_learner(pk.ordinal_dls(eyes, size=32, bs=16), opt_func=opt_func, cbs=[plant_overflow(0, 2), record])
    learn.training_step.loss_scale = torch.tensor(16.0)
    learn.fit(1)
    is_unchanged = [
        all(
            torch.equal(first, second) for first, second in zip(*states[step - 1 : step + 1], strict=True) if first.ndim
        )
        for step in range(1, 5)
    ]
    assert is_unchanged == [False, True, False, False]
    assert np.isfinite([*learn.recorder.losses, *learn.recorder.values[0]]).all()
    assert learn.training_step.loss_scale >= 16
    assert "1 of this epoch's 5 steps overflowed" in caplog.text


@pytest.mark.parametrize("job", ["eyes", "cells"])
def test_a_run_finishes_after_overflows_in_training_and_validation(request, job, tmp_path, caplog):
    def build_learner(dls):
        return create_learner(dls, average=0.9, cbs=[plant_overflow(0, 0), plant_overflow(1, 0, in_training=False)])

    data = request.getfixturevalue(job)
    run = pk.train(data, tmp_path, learner_factory=build_learner, size=32, epochs=2, bs=16)
    assert "steps overflowed" in caplog.text
    assert [{"train_loss", "valid_loss", "score"} <= set(epoch) for epoch in run.summary["history"][0]] == [True] * 2
    assert all(each.isfinite().all() for each in run.predictor.members[0].model.state_dict().values())
    assert np.isfinite(run.predictor.predict(data).scores).all()


def test_a_model_that_always_overflows_trains_and_predicts_in_fp32(eyes, caplog):
    learn = create_learner(pk.ordinal_dls(eyes, size=32, bs=16))
    learn.model.body.conv1[0].weight.data *= 1e6  # Batch normalisation cancels this in fp32
    before = learn.model.head[-2].weight.clone()
    learn.fit(2)
    assert ("continues in fp32" in caplog.text, torch.equal(before, learn.model.head[-2].weight)) == (True, False)
    predict = partial(pk.fit_predictor(learn).predict, eyes)
    np.testing.assert_array_equal(predict(precision="fp16").scores, predict(precision="fp32").scores)


@pytest.mark.parametrize(
    ("capability", "targets", "is_usable"),
    [
        ((6, 0), ["sm_70", "sm_75", "sm_120", "compute_120"], False),
        ((7, 5), ["sm_70", "sm_120"], True),
        ((8, 9), ["sm_86", "sm_90a"], True),
        ((12, 0), ["sm_80", "sm_90"], False),
        ((12, 0), ["sm_90", "compute_90"], True),
        ((9, 4), ["gfx942"], True),
    ],
)
def test_a_gpu_without_kernels_is_refused_before_decoding(eyes, tmp_path, monkeypatch, capability, targets, is_usable):
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: targets)
    monkeypatch.delattr(ImageSpec, "load")
    with simulate_cuda(capability, 0):
        assert not is_usable or select_device().type == "cuda"
        for call in [] if is_usable else [partial(pk.train, eyes, tmp_path, **TINY), partial(pk.ordinal_dls, eyes)]:
            with pytest.raises(pk.InputError, match=f"capability {capability[0]}.0.*T4"):
                call()


def test_batches_follow_a_device_that_is_not_cuda(eyes):
    """The meta device stands in for MPS: it refuses to mix its tensors with the CPU's."""
    dls = pk.ordinal_dls(eyes, size=32, augment=False).to(torch.device("meta"))
    assert [each.device.type for dl in dls.loaders for each in dl.one_batch()] == ["meta"] * 4


def test_earlier_folds_are_freed(eyes, tmp_path, monkeypatch):
    references, alive_counts, create = [], [], fold_training.create_fold_learner

    def create_and_track(*arguments):
        alive_counts.append(sum(reference() is not None for reference in references))
        learn = create(*arguments)
        references.extend(map(weakref.ref, [learn, learn.model, learn.dls.train.rows]))
        return learn

    monkeypatch.setattr(fold_training, "create_fold_learner", create_and_track)
    gc.disable()
    try:
        pk.cross_validate(eyes, tmp_path, 3, epochs=1, **TINY)
    finally:
        gc.enable()
    assert (alive_counts, any(reference() for reference in references)) == ([0, 0, 0], False)


@pytest.mark.parametrize(
    "arch",
    [
        "resnet10t",
        "regnety_002",
        "densenet121",
        "test_efficientnet",
        "mobilenetv3_small_050",
        "test_convnext",
        "test_vit",
        "deit_tiny_distilled_patch16_224",
        "swin_s3_tiny_224",
        "maxvit_rmlp_pico_rw_256",
        "levit_128s",
        "efficientformerv2_s0",
        "mobilevit_xxs",
        "gmlp_ti16_224",
    ],
)
def test_any_timm_family_trains_and_predicts_at_another_size(cells, arch, tmp_path):
    ids = [f"tr{row:05}" for row in range(4)]
    dls = pk.rgby_dls(cells, size=72, bs=2, train_ids=ids[:2], valid_ids=ids[2:], augment=False)
    learn = pk.rgby_learner(dls, arch, pretrained=False, precision="fp32", drop_path=0.1)
    before = next(learn.model.parameters()).clone()
    pk.fit_stages(learn, [pk.Stage(2, start_size=0.5)])
    assert not torch.equal(before, next(learn.model.parameters()))
    predictor = pk.fit_predictor(learn)
    expected, actual = (
        each.extract_embeddings(dls.valid.rows.sources)
        for each in (predictor, pk.load_predictor(predictor.save(tmp_path)))
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
    assert np.isfinite(actual).all()
