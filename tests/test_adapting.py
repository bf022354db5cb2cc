"""Recalibration, fitted blends, mean grades, ROC curves and single-label tables."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import TINY
from sklearn import metrics
from torch import nn

import proteinkappa as pk
from proteinkappa.decisions.operating_points import OperatingPoint


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return pk.make_graded(tmp_path_factory.mktemp("site"), 150, 1, size=48, seed=11)


@pytest.fixture(scope="module")
def good_run(eyes, tmp_path_factory):
    return pk.train(eyes, tmp_path_factory.mktemp("run"), folds=2, epochs=12, bs=16, **TINY)


def test_recalibration_undoes_a_shift_and_changes_nothing_else(good_run, site, tmp_path):
    predictor = good_run.predictor
    shifted = replace(predictor, members=[replace(each, offset=each.offset + 3) for each in predictor.members])
    rule, adapted = shifted.rule.to_dict(), shifted.recalibrate(site)
    assert adapted.score.value > pk.evaluate_predictor(shifted, site).score.value + 0.3
    assert shifted.rule.to_dict() == rule and adapted.members == shifted.members
    rows = adapted.validation
    decisions = pk.cross_fit(lambda *pair: pk.fit_cutpoints(*pair, 5), rows.outputs, rows.targets, groups=rows.groups)
    assert adapted.score.value == pytest.approx(metrics.cohen_kappa_score(rows.targets, decisions, weights="quadratic"))
    evaluation = pk.evaluate_predictor(pk.load_predictor(adapted.save(tmp_path)), site)
    assert "were fitted on 150 of the scored rows" in repr(evaluation)


def test_labels_that_the_site_lacks_keep_their_thresholds(good_run, site):
    samples, saved = pk.load_samples(site), good_run.predictor
    mild = samples.take(np.flatnonzero(samples.targets <= 2))
    values = saved.recalibrate(mild).rule.values
    assert (values[2:] == saved.rule.values[2:]).all() and (values[:2] != saved.rule.values[:2]).all()
    with pytest.raises(pk.InputError, match=r"needs 99 or more rows with the `positive_label` 2"):
        saved.recalibrate(mild, sensitivity=0.99, positive_label=2)


def test_thirds_are_mean_grades_and_must_lie_on_the_scale(eyes):
    table = pd.read_csv(eyes / "train.csv", dtype=str)
    table.loc[:9, "diagnosis"] = ["1,33", "2,67", "1,25", "0,5", "3,75"] * 2
    np.testing.assert_allclose(pk.load_samples(eyes, table=table).targets[:3], [1.33, 2.67, 1.25])
    with pytest.raises(pk.InputError, match="outside the grades"):
        pk.load_samples(eyes, table=table.replace("0,5", "4,5"))


def test_recalibration_leaves_out_training_images(good_run, eyes):
    with pytest.raises(pk.InputError, match="trained on all 96"):
        good_run.predictor.recalibrate(eyes)


def test_the_command_reaches_the_sensitivity(good_run, site, tmp_path, cli):
    arguments = ["recalibrate", good_run.path, site, "--sensitivity", 0.9, "--positive-label", 2, "--out"]
    status, out, _ = cli(*arguments, tmp_path)
    evaluation = pk.evaluate_predictor(tmp_path, site)
    assert status == 0 and "Before recalibration" in out
    assert 0.9 <= metrics.recall_score(evaluation.targets >= 2, evaluation.decisions >= 2) < 0.95
    for path in (tmp_path, good_run.path):
        assert "already holds a predictor" in cli(*arguments, path)[2]


@pytest.mark.parametrize("rule", [pk.Thresholds([0.5] * 3), pk.Thresholds([0.5] * 3, "top")])
def test_an_operating_point_holds_on_new_rows(rule):
    rng, sensitivities = np.random.default_rng(0), []
    for _ in range(200):
        targets = np.eye(3, dtype=bool)[rng.integers(3, size=400)]
        scores = 1 / (1 + np.exp(-rng.normal(targets, 1)))
        decisions = OperatingPoint(1, 0.95).apply(rule, scores[:200], targets[:200]).predict(scores[200:])
        sensitivities.append(decisions[targets[200:, 1], 1].mean())
        assert rule.method != "top" or (decisions.sum(1) == 1).all()
    assert 0.948 < np.mean(sensitivities) < 0.97


def test_fitted_weights_drop_a_useless_run(good_run, eyes, tmp_path, cli):
    table = pd.read_csv(eyes / "train.csv")
    useless = pk.train(eyes, tmp_path / "useless", table=table, folds=2, epochs=1, **TINY)
    with np.load(useless.path / "held-out.npz") as arrays:
        noisy = dict(arrays, outputs=np.random.default_rng(0).normal(2, 3, 96))
    np.savez(useless.path / "held-out.npz", **noisy)
    assert cli("blend", good_run.path, useless.path, "--weights", "auto", "--out", tmp_path / "auto")[0] == 0
    auto, equal = pk.Run(tmp_path / "auto"), pk.blend([good_run, useless], tmp_path / "equal")
    assert auto.summary["settings"]["weights"][1] < 0.1 and auto.score.value > equal.score.value + 0.1
    assert auto.validation.score == auto.score
    scores = pd.read_csv(auto.path / "test-scores.csv").score
    np.testing.assert_allclose(scores, auto.predictor.predict(eyes).scores, atol=1e-4)


def test_predictors_of_learners_blend(eyes, tmp_path):
    dls = pk.ordinal_dls(eyes, size=32, valid_share=0.4)
    learners = [
        pk.ordinal_learner(dls, "test_resnet", pretrained=False),
        pk.ordinal_learner(dls, nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 1))),
    ]
    predictors = [pk.fit_predictor(learn) for learn in learners]
    blend = pk.blend(predictors, tmp_path, weights=[1, 3])
    first, second = (each.predict(eyes).scores for each in predictors)
    np.testing.assert_allclose(blend.predictor.predict(eyes).scores, (first + 3 * second) / 4, atol=1e-5)


@pytest.mark.parametrize(("lowest", "decimal", "loss"), [(0, ".", "mse"), (1, ",", "cross_entropy")])
def test_mean_grades_train_as_they_are_and_are_scored_rounded(own_eyes, tmp_path, lowest, decimal, loss):
    table = pd.read_csv(own_eyes / "train.csv")
    second_reader = (table.diagnosis + np.random.default_rng(0).integers(-1, 2, 96)).clip(0, 4)
    means = (table.diagnosis + second_reader) / 2 + lowest
    table.assign(diagnosis=means).to_csv(own_eyes / "train.csv", index=False, sep=";", decimal=decimal)
    samples = pk.load_samples(own_eyes)
    assert samples.labels.names == tuple(str(lowest + index) for index in range(5))
    np.testing.assert_allclose(pk.load_samples(samples.to_frame()).targets, means - lowest, atol=1e-5)
    assert (pk.ordinal_dls(samples, size=32).one_batch()[1] % 1).max() == pytest.approx(0.5, abs=1e-5)
    assert pk.audit(own_eyes).can_train
    run = pk.train(own_eyes, tmp_path / "run", folds=2, epochs=1, loss=loss, **TINY)
    rows = pd.read_csv(run.path / "oof.csv")
    assert (
        rows.diagnosis.tolist()
        == means.round().tolist()
        == pd.read_csv(run.path / "samples.csv").label.round().tolist()
    )
    assert run.score.value == pytest.approx(
        metrics.cohen_kappa_score(means.round(), rows.predicted, weights="quadratic")
    )


def test_roc_curves_have_the_reported_areas(good_run, cells_run):
    grades, classes = good_run.validation, cells_run.validation
    for evaluation, table, name in [(grades, grades.boundaries, "grade"), (classes, classes.classes, "name")]:
        for label, curve in evaluation.roc_curves.groupby("name"):
            index = evaluation.labels.names.index(label)
            pair = (
                (grades.targets >= index, grades.outputs)
                if name == "grade"
                else (classes.targets[:, index], classes.outputs[:, index])
            )
            expected = pytest.approx(metrics.roc_auc_score(*pair))
            assert np.trapezoid(curve.true_positive_rate, curve.false_positive_rate) == expected
            assert table.set_index(name).auc[label] == expected
    assert list(grades.roc_curves.name.unique()) == list("1234") and classes.confusion_matrix.empty


@pytest.mark.report
def test_single_classes_have_an_accuracy_and_a_confusion_matrix(eyes, tmp_path):
    run = pk.train(eyes, tmp_path / "run", task="multilabel", folds=2, epochs=2, **TINY)
    rows, evaluation = pd.read_csv(run.path / "oof.csv"), pk.evaluate_predictor(run, out=tmp_path / "paper")
    np.testing.assert_array_equal(evaluation.confusion_matrix, metrics.confusion_matrix(rows.diagnosis, rows.predicted))
    accuracy = evaluation.metrics.set_index("metric").value["accuracy"]
    assert accuracy == pytest.approx(metrics.accuracy_score(rows.diagnosis, rows.predicted))
    assert {"confusion-matrix.pdf", "roc-curves.png", "roc-curves.csv"} <= {
        path.name for path in (tmp_path / "paper").iterdir()
    }
