"""What a run or a predictor reports about its recipe is what it used."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.callback.tracker import SaveModelCallback
from helpers import TINY

import proteinkappa as pk
from proteinkappa.runs.fold_job import FoldJob, create_fold_learner
from proteinkappa.runs.planning import plan_run
from proteinkappa.training.predictor_fitting import create_member

SELECTION_NOTE = "The epoch was selected"


def create_learner(data, **options):
    return pk.ordinal_learner(pk.ordinal_dls(data, size=32, bs=8, **options), "test_resnet", pretrained=False)


def test_only_an_inferred_image_kind_is_a_warning(eyes, tmp_path, caplog):
    pk.ordinal_dls(eyes, size=32, bs=8, image_kind="fundus")
    assert "Image kind" not in caplog.text
    pk.ordinal_dls(eyes, size=32, bs=8)
    plan_run(eyes, tmp_path, TINY)
    assert caplog.text.count("Image kind: fundus") == 2


@pytest.mark.parametrize(("augment", "expected"), [(False, "none"), ("upright", "mirror"), ({"zoom": 0}, "flips")])
def test_a_predictors_default_views_follow_the_augmentation(eyes, augment, expected):
    assert pk.fit_predictor(create_learner(eyes, augment=augment)).members[0].tta == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"augment": "upright"}, "mirror"),
        ({"augment": "upright", "tta": "flips"}, "flips"),
        ({"augment": "upright", "recipe": pk.Recipe(tta="half_turn")}, "half_turn"),
        ({"image_kind": "radiograph", "recipe": pk.RECIPES["fast"]["ordinal"]}, "mirror"),
        ({"image_kind": "other", "recipe": replace(pk.RECIPES["fast"]["ordinal"], bs=8)}, "none"),
    ],
)
def test_a_runs_views_follow_the_augmentation_unless_given(eyes, tmp_path, options, expected):
    recipe, splits = plan_run(eyes, tmp_path, options | TINY)
    learn = create_fold_learner(FoldJob(splits, 0, recipe, 0, tmp_path), torch.device("cpu"))
    assert create_member(learn, recipe.tta, recipe.usual_tta).tta == expected


def test_the_summary_has_the_views_of_the_predictor(eyes_run):
    assert eyes_run.summary["settings"]["tta"] == eyes_run.predictor.members[0].tta == "flips"


@pytest.mark.parametrize("options", [{}, {"lr": 2e-3}, {"spread": (0.2, 0.5, 2)}])
def test_recorded_learning_rates_reproduce_the_run(eyes, tmp_path, monkeypatch, options):
    monkeypatch.setattr(
        "proteinkappa.training.learners.get_default_learning_rate", lambda *_, **__: (1e-3, (0.3, 1, 3))
    )
    first = pk.train(eyes, tmp_path / "first", epochs=1, **TINY, **options)
    recorded = {name: first.summary["settings"][name] for name in ("lr", "spread")}
    assert recorded["lr"] == pytest.approx(options.get("lr", 1e-3))
    second = pk.train(eyes, tmp_path / "second", epochs=1, **TINY, **recorded)
    np.testing.assert_allclose(second.validation.outputs, first.validation.outputs, atol=1e-5)


def test_fit_predictor_reports_a_selected_epoch(eyes, tmp_path, caplog):
    learn = create_learner(eyes)
    learn.path = tmp_path
    learn.fit(1)
    pk.fit_predictor(learn)
    assert SELECTION_NOTE not in caplog.text
    learn.fit(1, cbs=SaveModelCallback())
    assert SELECTION_NOTE in str(pk.fit_predictor(learn).validation)
    assert SELECTION_NOTE in caplog.text


def test_continued_and_compared_runs_report_a_selected_epoch(eyes, tmp_path, caplog):
    selected = pk.train(eyes, tmp_path / "selected", epochs=1, keep_best=True, **TINY)
    continued = pk.train(eyes, tmp_path / "continued", epochs=1, weights=selected.path, **TINY)
    assert SELECTION_NOTE in str(continued)
    caplog.clear()
    pk.compare_runs(selected, continued)
    assert caplog.text.count(SELECTION_NOTE) == 2


def test_training_in_python_warns_of_images_without_labels(own_eyes, tmp_path, caplog):
    table = pd.read_csv(own_eyes / "train.csv", dtype=str)
    table[3:].to_csv(own_eyes / "train.csv", index=False)
    plan_run(own_eyes, tmp_path / "run", TINY)
    assert "3 images" in caplog.text
