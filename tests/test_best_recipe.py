"""A run with two backbones: the blend, the time limit, and continuing."""

import numpy as np
import pandas as pd
import pytest
from helpers import TINY

import proteinkappa as pk

BEST = {**TINY, "recipe": "best", "blend_arch": "test_convnext", "folds": 2, "epochs": 1}


@pytest.fixture(scope="module")
def best_run(eyes, tmp_path_factory):
    return pk.train(eyes, tmp_path_factory.mktemp("best"), **BEST)


def test_the_run_is_the_fitted_blend_of_two_runs(best_run, eyes, tmp_path):
    parts = [
        pk.train(eyes, tmp_path / arch, **BEST | {"arch": arch, "blend_arch": "none"})
        for arch in ("test_resnet", "test_convnext")
    ]
    blend = pk.blend(parts, tmp_path / "blend", weights="auto")
    for name in ("oof.csv", "submission.csv"):
        pd.testing.assert_frame_equal(pd.read_csv(best_run.path / name), pd.read_csv(blend.path / name))
    assert best_run.summary["settings"]["blend_weights"] == blend.summary["settings"]["weights"]
    assert best_run.validation.score == best_run.score and "samples.csv" in best_run.summary["files"]
    assert not (best_run.path / "unfinished-run").exists()
    assert pk.train(eyes, best_run.path, resume=True, **BEST).score == best_run.score


def test_a_stopped_run_has_a_submission_and_resumes_to_the_same_result(best_run, eyes, tmp_path, caplog):
    stopped = pk.train(eyes, tmp_path, max_hours=1e-6, **BEST)
    assert "hours on this CPU" in caplog.text and "test_convnext is left out" in repr(stopped)
    assert len(pd.read_csv(tmp_path / "submission.csv")) == 7 and not stopped.summary["complete"]
    resumed = pk.train(eyes, tmp_path, resume=True, **BEST)
    np.testing.assert_allclose(resumed.validation.outputs, best_run.validation.outputs, atol=1e-5)


def test_each_backbone_continues_from_its_own_folds(best_run, eyes, tmp_path):
    continued = pk.train(eyes, tmp_path, recipe="best", weights=best_run, size=32, epochs=1, lr=1e-12)
    assert [each.name for each in continued.predictor.members] == [each.name for each in best_run.predictor.members]
    np.testing.assert_array_equal(continued.validation.held_out.folds, best_run.validation.held_out.folds)


def test_missing_weights_of_the_second_backbone_are_reported_before_training(eyes, tmp_path):
    (tmp_path / "convnext_tiny.in12k_ft_in1k.safetensors").touch()
    with pytest.raises(pk.InputError, match=r"no weights file at .*tf_efficientnetv2_s"):
        pk.train(eyes, tmp_path / "run", recipe="best", weights=tmp_path)


def test_a_second_backbone_that_diverges_is_left_out(eyes, tmp_path, monkeypatch):
    def get_learning_rate(model, pretrained):
        return 1e30 if model.spec.arch == "test_convnext" else 1e-3, None

    monkeypatch.setattr("proteinkappa.training.learners.get_default_learning_rate", get_learning_rate)
    run = pk.train(eyes, tmp_path, **BEST)
    assert "test_convnext is left out" in repr(run) and "submission.csv" in run.summary["files"]
