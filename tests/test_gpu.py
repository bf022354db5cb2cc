"""On a real GPU, a step and a prediction equal the CPU's, and no step waits for the device."""

import threading
import warnings

import numpy as np
import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.training import GradientAccumulation
from helpers import TINY

import proteinkappa as pk
from proteinkappa.loaders import dataset_index
from proteinkappa.training import cuda_graphs

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def main_thread_waits():
    """The source lines at which torch's debug mode reports a wait, except in the upload threads."""
    locations = []

    def record_wait(message, category, filename, line_number, *_):
        if "synchronizing CUDA operation" in str(message) and threading.current_thread() is threading.main_thread():
            locations.append(f"{filename}:{line_number}")

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = record_wait
        yield locations
    torch.cuda.set_sync_debug_mode("default")


def create_learner(data, device, **options):
    torch.manual_seed(0)
    dls = pk.rgby_dls(data, size=32, bs=8, augment=False, device=device, valid_share=0.4)
    return pk.rgby_learner(dls, "test_resnet", pretrained=False, **options)


@pytest.mark.parametrize(("precision", "minimum_cosine"), [("fp32", 0.99), ("fp16", 0.95), ("bf16", 0.8)])
def test_a_steps_gradient_equals_the_cpus(cells, precision, minimum_cosine):
    gradients = []

    def record_gradient(learn):
        if learn.iter == 0:
            gradients.append(torch.cat([parameter.grad.flatten() for parameter in learn.model.parameters()]).cpu())

    for device, name in [("cpu", "fp32"), ("cuda", precision)]:
        callback = Callback(before_step=record_gradient)
        callback.order = 11  # After unscaling
        pk.fit_stages(create_learner(cells, device, precision=name), [pk.Stage(1)], seed=0, cbs=[callback])
    assert torch.cosine_similarity(*gradients, dim=0) > minimum_cosine
    assert gradients[1].norm() == pytest.approx(gradients[0].norm(), rel=0.1)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_a_prediction_equals_the_cpus(eyes, eyes_run, precision):
    actual = eyes_run.predictor.predict(eyes, device="cuda", precision=precision).scores
    np.testing.assert_allclose(actual, eyes_run.predictor.predict(eyes, device="cpu").scores, atol=0.03)


@pytest.mark.parametrize("free_bytes", [0, 2**34], ids=["streamed", "resident"])
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_batches_equal_the_cpus_and_never_synchronise(cells, precision, free_bytes, monkeypatch, main_thread_waits):
    monkeypatch.setattr(dataset_index, "_get_free_gpu_bytes", lambda _: free_bytes)
    learn = create_learner(cells, "cuda", precision=precision, mixup=0.4, average=0.9)
    for actual, expected in zip(learn.dls.valid, create_learner(cells, "cpu").dls.valid, strict=True):
        np.testing.assert_allclose(actual[0].cpu().numpy(), expected[0].numpy(), atol=1e-4)

    def set_mode(learn):
        torch.cuda.set_sync_debug_mode("warn" if learn.iter < learn.n_iter - 1 else "default")

    learn.fit_one_cycle(2, cbs=Callback(after_batch=set_mode))
    assert not main_thread_waits
    torch.cuda.set_sync_debug_mode("warn")
    next(learn.model.parameters()).sum().item()
    assert main_thread_waits  # The fixture detects a wait
    assert np.isfinite(learn.recorder.values[-1]).all()


@pytest.mark.parametrize("uses_graphs", [False, True])
def test_training_continues_after_an_overflow(cells, uses_graphs, caplog):
    def plant_overflow(callback):
        if callback.training and (callback.epoch, callback.iter) == (1, 2):
            callback.learn.xb = (callback.x * 1e9,)

    learn = create_learner(cells, "cuda", precision="fp16", cuda_graphs=uses_graphs)
    learn.fit_one_cycle(3, cbs=Callback(before_batch=plant_overflow))
    assert "1 of this epoch's 4 steps overflowed" in caplog.text
    assert np.isfinite(learn.recorder.values).all()
    assert all(each.isfinite().all() for each in learn.model.state_dict().values())


def test_a_run_resumes_on_the_gpu(eyes, tmp_path):
    stopped = pk.cross_validate(eyes, tmp_path, 2, epochs=2, max_hours=1e-6, **TINY)
    assert not stopped.summary["complete"]
    assert pk.cross_validate(eyes, tmp_path, 2, epochs=2, resume=True, **TINY).summary["complete"]


@pytest.mark.parametrize("uses_graphs", [False, True])
def test_running_out_of_memory_splits_the_batch(eyes, caplog, uses_graphs):
    learn = pk.ordinal_learner(
        pk.ordinal_dls(eyes, size=512, bs=64, augment=False), "resnet34", pretrained=False, cuda_graphs=uses_graphs
    )
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2.5 * 2**30 / torch.cuda.mem_get_info()[1])
    try:
        learn.fit(1)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "micro-batches" in caplog.text
    assert np.isfinite(learn.recorder.values[-1]).all()


@pytest.mark.parametrize(
    ("arch", "precision", "free_bytes", "options"),
    [
        ("test_resnet", "fp32", 0, {"dropout": 0.2, "mixup": 0.4, "average": 0.9}),
        ("test_resnet", "fp16", 2**34, {"cbs": GradientAccumulation(16)}),
        ("test_resnet", "fp16", 0, {"opt_func": torch.optim.SGD}),
        ("convnext_atto", "bf16", 2**34, {"drop_path": 0.1}),
    ],
)
def test_cuda_graphs_train_the_same_weights(cells, arch, precision, free_bytes, options, monkeypatch, tmp_path):
    monkeypatch.setattr(dataset_index, "_get_free_gpu_bytes", lambda _: free_bytes)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    recordings, record = [], cuda_graphs._Recording
    monkeypatch.setattr(cuda_graphs, "_Recording", lambda *arguments: recordings.append(1) or record(*arguments))
    states = []
    for uses_graphs in (False, True):
        torch.manual_seed(0)
        dls = pk.rgby_dls(cells, size=64, bs=8)
        learn = pk.rgby_learner(dls, arch, pretrained=False, precision=precision, cuda_graphs=uses_graphs, **options)
        pk.fit_stages(learn, [pk.Stage(1, frozen=True), pk.Stage(3, start_size=0.5)], seed=0)
        states.append(learn.model.state_dict())
    assert len(recordings) >= 3  # Frozen, at half the size, and at the full size
    torch.testing.assert_close(*states)
    learn.export(tmp_path / "learner.pkl")


def test_a_run_with_cuda_graphs_equals_one_without(eyes, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    for uses_graphs in (False, True):
        pk.cross_validate(eyes, tmp_path / str(uses_graphs), 2, epochs=2, bs=8, cuda_graphs=uses_graphs, **TINY)
    assert (tmp_path / "True/oof.csv").read_text() == (tmp_path / "False/oof.csv").read_text()
