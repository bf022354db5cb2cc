"""The decision rules on real models' scores, beside the ones that Kaggle kernels use.

python -m benchmarks.rules DATA/scores
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import leastsq, minimize
from scipy.special import expit, logit
from sklearn.metrics import cohen_kappa_score, f1_score

import proteinkappa as pk
from benchmarks.measure import print_header, print_row, time_call
from proteinkappa.base.arrays import Array


def compute_reference_kappa(cuts: Array, scores: Array, grades: Array) -> float:
    predicted = np.digitize(scores, np.sort(cuts))
    return cohen_kappa_score(grades, predicted, weights="quadratic", labels=range(len(cuts) + 1))


def fit_nelder_mead(scores: Array, grades: Array) -> Array:
    start = np.arange(grades.max()) + 0.5
    return np.sort(minimize(lambda cuts: -compute_reference_kappa(cuts, scores, grades), start, method="Nelder-Mead").x)


def fit_joint_least_squares(probs: Array, targets: Array) -> Array:
    """The protein kernel's fit: all classes in one problem."""
    logits = logit(probs.clip(1e-7, 1 - 1e-7))

    def compute_residuals(thresholds: Array) -> Array:
        soft = expit(25 * (logits - thresholds))
        return np.append(2 * (soft * targets).sum(0) / ((soft + targets).sum(0) + 1e-6) - 1, 1e-5 * thresholds)

    return expit(leastsq(compute_residuals, np.zeros(probs.shape[1]), full_output=True)[0])


def create_random_splits(row_count: int, fit_row_count: int, count: int) -> list[list[Array]]:
    """Pairs of fit rows and test rows. The defaults were chosen on seeds under 100."""
    return [
        np.split(np.random.default_rng(1000 + seed).permutation(row_count), [fit_row_count]) for seed in range(count)
    ]


def measure_cutpoints(scores: Array, grades: Array) -> None:
    print_header("Rows", "Exact kappa", "Nelder-Mead kappa", "Exact ms", "Nelder-Mead ms", "Times as fast")
    for count in (300, 3000, len(scores)):
        rows = create_random_splits(len(scores), count, 1)[0][0]
        data = scores[rows], grades[rows]
        exact, search = partial(pk.fit_cutpoints, *data, method="exact"), partial(fit_nelder_mead, *data)
        our_seconds, reference_seconds = time_call(exact, 9), time_call(search, 3)
        print_row(
            count,
            compute_reference_kappa(exact().values, *data),
            compute_reference_kappa(search(), *data),
            our_seconds * 1e3,
            reference_seconds * 1e3,
            reference_seconds / our_seconds,
        )

    methods = ["exact", "moments", "prevalence", "blended"]
    print_header("Scale", "Fitted on", *methods, "Default minus exact")
    scales: dict[str, Array] = {
        "as given": scores,
        "exponential": np.exp(scores),
        "cubed": scores**3,
        "sigmoid": expit(2 * scores - 5),
    }
    for name, transformed in scales.items():
        for count in (100, 300, 3000):
            splits = create_random_splits(len(scores), count, 100)
            means = [
                np.mean(
                    [
                        pk.kappa(
                            pk.fit_cutpoints(transformed[fit], grades[fit], 6, method).predict(transformed[test_rows]),
                            grades[test_rows],
                        )
                        for fit, test_rows in splits
                    ]
                )
                for method in methods
            ]
            print_row(name, count, *means, f"{means[-1] - means[0]:+.4f}")


def measure_thresholds(models: dict[str, Array], targets: Array) -> None:
    def fit_rule(method: str, probs: Array, labels: Array) -> Callable[[Array], Array]:
        return pk.fit_thresholds(probs, labels, method).predict

    fits: dict[str, Any] = {
        method: partial(fit_rule, method) for method in ["fixed", "exact", "smoothed", "prevalence", "auto"]
    }
    fits["joint soft F1"] = partial(lambda probs, labels: pk.Thresholds(fit_joint_least_squares(probs, labels)).predict)
    print_header("Model", *fits)
    table = []
    for name, probs in models.items():
        splits = create_random_splits(len(probs), len(probs) // 2, 10)
        table.append(
            [
                np.mean(
                    [
                        f1_score(
                            targets[test_rows],
                            fit(probs[rows], targets[rows])(probs[test_rows]),
                            average="macro",
                            zero_division=0,
                        )
                        for rows, test_rows in splits
                    ]
                )
                for fit in fits.values()
            ]
        )
        print_row(name, *table[-1])
    gains = np.mean(table, axis=0) - np.mean(table, axis=0)[0]
    print_row("gain over 0.5", *gains)
    print(f"\nThe default gains {gains[-2] / gains[-1]:.2f} times what soft F1 does.")
    print_header("Model", "Default ms", "Joint least squares ms", "Times as fast")
    for name, probs in models.items():
        our_seconds, reference_seconds = (
            time_call(partial(pk.fit_thresholds, probs, targets), 9),
            time_call(partial(fit_joint_least_squares, probs, targets)),
        )
        print_row(name, our_seconds * 1e3, reference_seconds * 1e3, reference_seconds / our_seconds)


def measure_scaling(scores: Array, grades: Array, probs: Array, targets: Array) -> None:
    print_header("Rows", "Default cut-points s", "Exact cut-points s", "Default thresholds s (28 classes)")
    rng = np.random.default_rng(0)
    for count in (10_000, 100_000, 1_000_000):
        graded, labelled = rng.integers(len(scores), size=count), rng.integers(len(probs), size=count)
        cut = partial(pk.fit_cutpoints, scores[graded] + rng.normal(0, 0.01, count), grades[graded])
        print_row(
            count,
            time_call(cut),
            time_call(partial(cut, method="exact")),
            time_call(partial(pk.fit_thresholds, probs[labelled], targets[labelled])),
        )


def main(scores_directory: Path) -> None:
    panda, models = (
        pd.read_csv(scores_directory / "panda-out-of-fold.csv"),
        dict(np.load(scores_directory / "hpa-validation.npz")),
    )
    scores, grades, targets = panda.score.to_numpy(), panda.grade.to_numpy(), models.pop("targets")
    measure_cutpoints(scores, grades)
    measure_thresholds({name: probs.astype(float) for name, probs in models.items()}, targets)
    measure_scaling(scores, grades, next(iter(models.values())), targets)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
