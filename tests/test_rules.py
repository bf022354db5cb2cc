"""Seeded properties of the rules, against brute force and scikit-learn."""

from itertools import combinations_with_replacement

import numpy as np
import pytest
from scipy.optimize import leastsq
from scipy.special import expit, logit
from sklearn.metrics import cohen_kappa_score, f1_score

import proteinkappa as pk
from proteinkappa.decisions.cutpoints import CUTPOINT_METHODS
from proteinkappa.decisions.thresholds import THRESHOLD_METHODS


def compute_reference_kappa(predicted, grades, power):
    expected = (np.abs(predicted[:, None] - grades) ** power).mean()
    return 1 - (np.abs(predicted - grades) ** power).mean() / expected if expected else 0


@pytest.mark.parametrize(("weights", "power"), [("quadratic", 2), ("linear", 1)])
def test_exact_cutpoints_equal_brute_force(weights, power):
    for seed in range(150):
        rng = np.random.default_rng(seed)
        n_grades, n_rows = rng.integers(2, 6), rng.integers(1, 14)
        grades = rng.integers(n_grades, size=n_rows)
        scores = (rng.choice([-1, 0, 1, 1]) * grades + rng.normal(size=n_rows)).round(seed % 2)  # Many ties
        choices = combinations_with_replacement([*np.unique(scores), np.inf], n_grades - 1)
        best = max(compute_reference_kappa(np.digitize(scores, cuts), grades, power) for cuts in choices)
        rule = pk.fit_cutpoints(scores, grades, n_grades=n_grades, method="exact", weights=weights)
        assert compute_reference_kappa(rule.predict(scores), grades, power) == pytest.approx(best), seed


def test_exact_thresholds_equal_brute_force():
    for seed in range(100):
        rng = np.random.default_rng(seed)
        probs, targets = rng.random((12, 3)).round(1), rng.random((12, 3)) < 0.3
        decisions = probs[None] >= np.linspace(-0.05, 1.05, 12)[:, None, None]
        best = (2 * (decisions & targets).sum(1) / np.maximum(decisions.sum(1) + targets.sum(0), 1)).max(0).mean()
        assert pk.macro_f1(pk.fit_thresholds(probs, targets, "exact").predict(probs), targets) == pytest.approx(best)


def test_scores_match_scikit_learn():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        first, second = rng.choice([0, 1, 4], (2, 30))
        for weights in ("quadratic", "linear"):
            assert pk.kappa(first, second, weights=weights) == pytest.approx(
                cohen_kappa_score(first, second, weights=weights, labels=range(5))
            )
        first, second = rng.random((2, 30, 5)) < [0, 0.05, 0.2, 0.5, 1]
        assert pk.macro_f1(first, second) == pytest.approx(f1_score(first, second, average="macro", zero_division=0))


def test_soft_f1_equals_the_joint_least_squares():
    rng = np.random.default_rng(0)
    targets = rng.random((4000, 3)) < 0.3
    logits = 2 * targets + rng.normal(size=targets.shape) - 1

    def compute_soft_f1(thresholds):
        soft = expit(25 * (logits - thresholds))
        return 2 * (soft * targets).sum(0) / (soft + targets).sum(0)

    joint = leastsq(
        lambda values: np.append(compute_soft_f1(values) - 1, 1e-5 * values), np.zeros(3), full_output=True
    )[0]
    assert (
        compute_soft_f1(logit(pk.fit_thresholds(expit(logits), targets, "soft_f1").values))
        > compute_soft_f1(joint) - 1e-3
    ).all()


@pytest.mark.parametrize("method", THRESHOLD_METHODS)
def test_thresholds_are_finite_on_rare_classes_and_round_trip(method, tmp_path):
    probs = np.random.default_rng(0).random((40, 5))
    probs[:, 3], probs[:, 4] = 0, 1
    targets = np.zeros((40, 5), bool)
    targets[0, 1] = targets[:, 2] = targets[:9, 3:] = True
    rule = pk.fit_thresholds(probs, targets, method)
    assert np.isfinite(rule.values).all()
    np.testing.assert_array_equal(pk.load_rule(rule.save(tmp_path / "rule.json")).predict(probs), rule.predict(probs))


@pytest.mark.parametrize("method", sorted(set(CUTPOINT_METHODS) - {"argmax"}))
@pytest.mark.parametrize(
    ("scores", "grades"),
    [
        ([1.0], [2]),
        ([1, 1, 1], [0, 2, 4]),
        ([0, 1, 2], [3, 3, 3]),
        ([3, 2, 1], [0, 1, 4]),
        ([1e-30, 2e-30, 1e9], [0, 1, 4]),
    ],
)
def test_cutpoints_are_defined_on_degenerate_rows(method, scores, grades):
    values = pk.fit_cutpoints(scores, grades, n_grades=5, method=method).values
    assert len(values) == 4
    assert np.isfinite(values).all()


def test_default_rules_classify_separable_scores():
    rng = np.random.default_rng(0)
    grades, targets = rng.integers(5, size=400), rng.random((400, 3)) < [0.5, 0.1, 0.02]
    scores = grades + rng.uniform(-0.2, 0.2, 400)
    assert pk.kappa(pk.fit_cutpoints(scores, grades).predict(scores), grades) > 0.99
    for scale in (0.01, 1, 5):
        probs = expit(scale * (3 * targets + rng.uniform(-0.5, 0.5, targets.shape) - 2))
        assert pk.macro_f1(pk.fit_thresholds(probs, targets).predict(probs), targets) == 1


def test_default_thresholds_preserve_label_cardinality():
    rng = np.random.default_rng(0)
    probs, single = rng.random((200, 4)), np.eye(4)[rng.integers(4, size=200)]
    np.testing.assert_array_equal(pk.fit_thresholds(probs, single).predict(probs), np.eye(4)[probs.argmax(1)])
    assert pk.fit_thresholds(probs, np.maximum(single, probs > 0.9)).predict(probs / 1000).any(1).all()


@pytest.mark.parametrize(
    ("probs", "targets", "message"),
    [
        ([[3.0]], [[1]], "logits"),
        ([[np.nan]], [[1]], "NaN"),
        ([[0.1], [0.2]], [[1]], "unequal lengths"),
        ([[0.1]], [[2]], "0 or 1"),
        ([0.1], [1], "dimensions"),
    ],
)
def test_invalid_arrays_raise_with_the_cause(probs, targets, message):
    with pytest.raises(ValueError, match=message):
        pk.fit_thresholds(probs, targets)


def test_cross_fitted_noise_is_at_chance_and_intervals_cover():
    covered, noise = [], []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        grades = rng.integers(5, size=300)
        noise.append(pk.kappa(pk.cross_fit(pk.fit_cutpoints, rng.normal(size=300), grades), grades))
        estimate = pk.estimate_kappa(np.where(rng.random(300) < 0.7, grades, rng.integers(5, size=300)), grades)
        covered.append(estimate.low < 0.7 < estimate.high)
    assert abs(np.mean(noise)) < 0.03
    assert np.mean(covered) >= 0.85


def test_repeated_rows_do_not_narrow_a_grouped_interval():
    rng = np.random.default_rng(0)
    grades = rng.integers(5, size=100)
    predicted = (grades + rng.integers(-1, 2, 100)).clip(0, 4)
    original, duplicated = (
        pk.estimate_kappa(predicted, grades),
        pk.estimate_kappa(predicted.repeat(9), grades.repeat(9), groups=np.arange(900) // 9),
    )
    assert duplicated.high - duplicated.low == pytest.approx(original.high - original.low)
