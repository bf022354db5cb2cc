"""Intervals, metric tables, calibration, label issues and outliers, against scikit-learn and by simulation."""

import json
from dataclasses import asdict
from functools import partial

import numpy as np
import pytest
from scipy.special import expit, softmax
from scipy.stats import binomtest
from sklearn import metrics

import proteinkappa as pk
from proteinkappa.base.messages import InputError
from proteinkappa.decisions.calibration import (
    Calibrator,
    fit_class_calibrator,
    fit_grade_calibrator,
)
from proteinkappa.decisions.differences import estimate_f1_difference, estimate_kappa_difference
from proteinkappa.decisions.estimates import cross_fit_rows
from proteinkappa.decisions.label_issues import rank_label_issues
from proteinkappa.decisions.metrics import compute_class_metrics, compute_grade_metrics
from proteinkappa.decisions.outliers import fit_outlier_detector
from proteinkappa.decisions.reliability import compute_calibration_error, convert_to_binary_outcomes


def compute_coverage(estimates, true_value):
    return np.mean([estimate.low <= true_value <= estimate.high for estimate in estimates])


@pytest.mark.parametrize("recall", [0.2, 0.7])
@pytest.mark.parametrize("row_count", [300, 3100])
def test_f1_interval_covers_the_population_value_with_rare_classes(row_count, recall):
    prevalence, rng, estimates = np.geomspace(0.4, 0.0004, 28), np.random.default_rng(0), []
    for _ in range(20):
        targets = rng.random((row_count, 28)) < prevalence
        rates = np.where(targets, recall, (1 - recall) * prevalence / (1 - prevalence))  # F1 equals recall
        estimates.append(pk.estimate_f1(rng.random(targets.shape) < rates, targets))
    assert compute_coverage(estimates, recall) >= 0.85
    assert np.mean([estimate.high - estimate.low for estimate in estimates]) < (0.4 if row_count == 300 else 0.13)


def test_kappa_interval_covers_the_population_value_with_five_groups():
    rng, groups, estimates = np.random.default_rng(0), np.arange(500) // 100, []
    for _ in range(100):
        grades, agreement = rng.integers(5, size=500), rng.uniform(0.4, 1, 5)[groups]  # Kappa is the mean agreement
        predicted = np.where(rng.random(500) < agreement, grades, rng.integers(5, size=500))
        estimates.append(pk.estimate_kappa(predicted, grades, groups=groups))
    assert compute_coverage(estimates, 0.7) >= 0.9


def test_ten_correct_rows_give_a_wide_interval():
    grades = np.arange(10) % 5
    for estimate in pk.estimate_kappa(grades, grades), pk.estimate_f1(np.eye(5)[grades], np.eye(5)[grades]):
        assert estimate.value == estimate.high == 1
        assert estimate.low < 0.85


def test_one_group_gives_the_whole_range():
    predicted, actual = np.random.default_rng(0).integers(3, size=(2, 50))
    estimate = pk.estimate_kappa(predicted, actual, groups=["site"] * 50)
    assert (estimate.value, estimate.low, estimate.high) == (pytest.approx(pk.kappa(predicted, actual)), -1, 1)
    estimate = pk.estimate_f1(np.eye(3)[predicted], np.eye(3)[actual], groups=["site"] * 50)
    assert (estimate.low, estimate.high) == (0, 1)


@pytest.mark.parametrize("other_predictions", ["random", "correct", "highest"])
def test_kappa_interval_covers_when_nine_predictions_in_ten_are_equal(other_predictions):
    rng = np.random.default_rng(0)
    grades = rng.choice(5, 90_000, p=[0.49, 0.1, 0.27, 0.05, 0.09])
    others = rng.integers(5, size=len(grades)) if other_predictions == "random" else grades
    ranks = grades + rng.normal(0, 0.8, len(grades)) if other_predictions == "highest" else rng.random(len(grades))
    predicted = np.where(ranks > np.quantile(ranks, 0.9), others, 0)
    estimates = list(map(pk.estimate_kappa, predicted.reshape(-1, 30)[:400], grades.reshape(-1, 30)[:400]))
    assert compute_coverage(estimates, pk.kappa(predicted, grades)) >= 0.93


@pytest.mark.parametrize(("discordant_count", "is_significant"), [(0, False), (2, False), (20, True)])
def test_paired_difference_needs_enough_discordant_rows(discordant_count, is_significant):
    actual = np.arange(400) % 2
    first = np.where(np.arange(400) < 320, actual, 1 - actual)
    second = np.where(np.arange(400) < discordant_count, 1 - actual, first)
    for estimate, metric, encode in [
        (estimate_kappa_difference, pk.kappa, np.asarray),
        (estimate_f1_difference, pk.macro_f1, lambda grades: np.eye(2)[grades]),
    ]:
        better, worse, targets = map(encode, (first, second, actual))
        difference = estimate(better, worse, targets)
        assert difference.value == pytest.approx(metric(better, targets) - metric(worse, targets))
        assert (difference.low > 0) == is_significant
        assert (difference.high == difference.low) == (discordant_count == 0)


def test_class_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    targets = rng.random((600, 4)) < [0.5, 0.1, 0.01, 1]
    scores = (targets + rng.normal(size=targets.shape)).round(2)
    table = compute_class_metrics(scores, scores > 0.8, targets, groups=np.arange(600) // 2)
    expected = metrics.precision_recall_fscore_support(targets, scores > 0.8, average=None)[:3]
    expected += (metrics.average_precision_score(targets, scores, average=None),)
    for name, values in zip(["precision", "recall", "f1", "average_precision"], expected, strict=True):
        assert [getattr(row, name).value for row in table] == pytest.approx(values)


def test_grade_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    actual = rng.choice([0, 1, 3, 4], 500)
    scores = (actual + rng.normal(size=500)).round(2)
    predicted = scores.round().clip(0, 4)
    table = compute_grade_metrics(scores, predicted, actual, 5)
    assert table.confusion_matrix == metrics.confusion_matrix(actual, predicted, labels=range(5)).tolist()
    assert table.accuracy.value == pytest.approx(metrics.accuracy_score(actual, predicted))
    assert table.within_one_accuracy.value == pytest.approx(np.mean(abs(predicted - actual) < 2))
    exact_interval = binomtest(int((predicted == actual).sum()), 500).proportion_ci()
    assert (table.accuracy.low, table.accuracy.high) == pytest.approx(exact_interval, abs=0.005)
    for grade, boundary in enumerate(table.boundaries, 1):
        assert boundary.auc.value == pytest.approx(metrics.roc_auc_score(actual >= grade, scores))
        recalls = metrics.recall_score(actual >= grade, predicted >= grade, average=None)
        assert [boundary.specificity.value, boundary.sensitivity.value] == pytest.approx(recalls)


def test_duplicated_rows_do_not_narrow_grouped_metric_intervals():
    rng = np.random.default_rng(0)
    actual = rng.integers(2, size=60)
    arrays = [scores := actual + rng.normal(size=60), scores > 0.5, actual]
    original = compute_grade_metrics(*arrays, 2).boundaries[0]
    duplicated = compute_grade_metrics(*(each.repeat(9) for each in arrays), 2, groups=np.arange(540) // 9).boundaries[
        0
    ]
    for name in ("auc", "sensitivity", "specificity"):
        assert asdict(getattr(duplicated, name)) == pytest.approx(asdict(getattr(original, name)), abs=0.005)


@pytest.mark.parametrize(
    ("predicted", "actual"), [([2], [2]), ([0, 0, 0], [0, 0, 0]), ([0, 0], [3, 3]), ([0, 3], [3, 0])]
)
def test_degenerate_tables_are_valid_json_with_ordered_limits(predicted, actual):
    decisions, targets = np.eye(4)[predicted], np.eye(4)[actual]
    tables = [
        compute_grade_metrics(predicted, predicted, actual, 4),
        *compute_class_metrics(decisions, decisions, targets),
        pk.estimate_kappa(predicted, actual),
        pk.estimate_f1(decisions, targets),
    ]
    objects = []
    json.loads(json.dumps(list(map(asdict, tables)), allow_nan=False), object_hook=objects.append)
    estimates = [each for each in objects if "value" in each]
    assert len(estimates) == 33
    assert all(-1 <= each["low"] <= each["value"] <= each["high"] <= 1 for each in estimates)
    assert all(each["low"] < each["high"] for each in estimates)


@pytest.mark.parametrize("head", ["regression", "softmax"])
def test_grade_probabilities_are_calibrated_on_unseen_rows(head):
    rng = np.random.default_rng(0)
    grades = rng.choice([0, 1, 2, 4], 6000, p=[0.5, 0.1, 0.3, 0.1])
    scores = 0.6 + 0.6 * grades + rng.normal(0, 0.5, 6000)
    outputs = scores if head == "regression" else softmax(-4 * (scores[:, None] - np.arange(5)) ** 2, axis=1)
    calibrator = fit_grade_calibrator(outputs[:1000], grades[:1000], 5, levels=[0, 1, 2, 4])
    probabilities = Calibrator(**json.loads(json.dumps(calibrator.to_dict()))).predict(outputs[1000:])
    assert probabilities.sum(1) == pytest.approx(1)
    assert not probabilities[:, 3].any()
    predicted, outcomes = convert_to_binary_outcomes(probabilities, grades[1000:])
    assert max(map(compute_calibration_error, predicted.T, outcomes.T)) < 0.04


def test_single_label_probabilities_are_calibrated_and_sum_to_one():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (4000, 8))
    classes = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    fit = partial(fit_class_calibrator, exactly_one=True)
    probabilities = cross_fit_rows(fit, expit(0.4 * logits - 2), np.eye(8)[classes])
    assert probabilities.sum(1) == pytest.approx(1)
    assert compute_calibration_error(probabilities.max(1), probabilities.argmax(1) == classes) < 0.03


@pytest.mark.parametrize(
    ("scores", "grades"), [([1.0], [2]), ([1, 1, 1], [0, 2, 4]), ([0, 1, 2], [3, 3, 3]), ([1e9, 0, -1e9], [0, 1, 4])]
)
def test_calibration_is_defined_on_degenerate_rows(scores, grades):
    scores, grades, groups = np.array(scores), np.array(grades), [0] * len(grades)
    outputs = np.tile(expit(scores)[:, None], 5)
    for probabilities in (
        cross_fit_rows(partial(fit_grade_calibrator, n_grades=5), scores, grades, groups),
        cross_fit_rows(partial(fit_class_calibrator, exactly_one=True), outputs, np.eye(5)[grades], groups),
    ):
        assert probabilities.min() >= 0
        assert probabilities.sum(1) == pytest.approx(1)


def test_class_without_positives_gets_a_small_probability():
    outputs = np.random.default_rng(0).uniform(0.2, 0.8, (200, 1))
    assert fit_class_calibrator(outputs, np.zeros((200, 1))).predict(outputs).max() < 0.02


def test_calibrator_rejects_outputs_of_another_head():
    with pytest.raises(InputError, match="takes 1 outputs per row, but scores has 3"):
        fit_grade_calibrator([0.1, 1.9], [0, 2], 3).predict([[0.2, 0.3, 0.5]])


@pytest.mark.parametrize("job", ["ordinal", "single_label", "multilabel"])
def test_corrupted_labels_are_ranked_first_with_the_original_suggested(job):
    rng = np.random.default_rng(0)
    grades = rng.integers(5, size=1000)
    if job == "ordinal":
        original, outputs, fit = grades, grades + rng.normal(0, 0.3, 1000), partial(fit_grade_calibrator, n_grades=5)
        targets = np.concatenate([(grades[:20] + 2) % 5, grades[20:]])
    else:
        original = np.eye(5, dtype=bool)[grades] | (rng.random((1000, 5)) < 0.1 * (job == "multilabel"))
        outputs = expit(5 * original + rng.normal(size=original.shape) - 3)
        targets = np.concatenate([np.roll(original[:20], 1, axis=1), original[20:]])
        fit = partial(fit_class_calibrator, exactly_one=job == "single_label")
    issues = rank_label_issues(cross_fit_rows(fit, outputs, targets), targets)
    is_corrupted = issues.rows < 20
    assert is_corrupted[:30].sum() >= 18
    assert sum(map(np.array_equal, issues.suggested[is_corrupted], original[issues.rows[is_corrupted]])) >= 15


@pytest.mark.parametrize(("train_count", "valid_count"), [(1000, 300), (40, 300), (200, 30)])
def test_outlier_detector_flags_shifted_embeddings_only(train_count, valid_count):
    rng = np.random.default_rng(0)
    rows = 2 + rng.normal(size=(3300, 6)) @ rng.normal(size=(6, 64)) + rng.normal(0, 0.2, (3300, 64))
    detector = fit_outlier_detector(rows[:train_count], rows[1000 : 1000 + valid_count])
    assert np.mean(detector.compute_scores(rows[1300:]) > 1) < 0.04
    assert np.mean(detector.compute_scores(rows[1300:] + rng.normal(size=64)) > 1) > 0.95
    assert detector.components.shape[1] <= train_count / 4


def test_outlier_detector_handles_few_rows_and_constant_embeddings():
    assert fit_outlier_detector(np.ones((50, 8)), np.ones((4, 8))) is None
    detector = fit_outlier_detector(np.ones((50, 8)), np.ones((10, 8)))
    assert (detector.compute_scores([np.ones(8), np.arange(8)]) > 1).tolist() == [False, True]


def test_saving_a_rule_does_not_replace_another_file(tmp_path):
    (path := tmp_path / "labels.csv").write_text("id,label\n")
    with pytest.raises(InputError, match="not replaced"):
        pk.CutPoints([0.5]).save(path)
    assert path.read_text() == "id,label\n"
