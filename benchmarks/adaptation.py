"""What recalibration, fine-tuning, a group context and fitted blend weights gain, on rows that none was fitted on.

python -m benchmarks.adaptation DATA RUNS [--parts sites context blend] [--datasets NAME ...]

Runs are kept in RUNS, so the same command continues an interrupted one.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import proteinkappa as pk
from benchmarks.datasets import create_competition, read_table, score_submission
from benchmarks.measure import print_header, print_row


def split_site(data: Path, name: str) -> tuple[Any, Any]:
    """Two halves of another camera's graded photographs, by patient."""
    pattern, images = {"idrid": ("*.csv", "images"), "odir": ("grades.csv", "train_images")}[name]
    table = read_table(next((data / name).glob(pattern))).iloc[:, :2].set_axis(["id", "grade"], axis=1)
    samples = pk.load_samples(table, images=data / name / images)
    is_test = pk.make_holdout(samples.labels.indicator(samples.targets), 0.5, groups=samples.groups)
    return samples.take(np.flatnonzero(~is_test)), samples.take(np.flatnonzero(is_test))


def compare_sites(data: Path, runs: Path, _: list[str]) -> None:
    run = pk.train(data / "aptos", runs / "aptos", resume=True)
    print_header("Site", "Rows fitted, tested", "Predictor", "Kappa", "Sensitivity, specificity", "Calibration error")
    for name in ("idrid", "odir"):
        fitted, test = split_site(data, name)
        predictors = {
            "APTOS": run.predictor,
            "recalibrated": run.predictor.recalibrate(fitted),
            "at sensitivity 0.95": run.predictor.recalibrate(fitted, sensitivity=0.95, positive_label=2),
            "fine-tuned": pk.train(fitted, runs / f"{name}-tuned", weights=run, folds=3, resume=True).predictor,
        }
        for title, predictor in predictors.items():
            evaluation = pk.evaluate_predictor(predictor, test)
            boundary = evaluation.boundaries.set_index("grade").loc["2"]
            rates = f"{boundary.sensitivity:.2f}, {boundary.specificity:.2f}"
            print_row(
                name,
                f"{len(fitted)}, {len(evaluation.ids)}",
                title,
                evaluation.score,
                rates,
                boundary.calibration_error,
            )


def prepare_competition(data: Path, runs: Path, name: str) -> tuple[Path, pd.DataFrame]:
    """A competition directory in `runs`, whose test table has the groups."""
    root, test = create_competition(data, name, runs / f"{name}-data")
    if name != "aptos":
        test.drop(columns=test.columns[1]).to_csv(root / "test.csv", index=False)
    return root, test


def compare_context(data: Path, runs: Path, names: list[str]) -> None:
    print_header("Data set", "Weight", "Test score of single rows", "With `group_context`")
    for name in names:
        root, test = prepare_competition(data, runs, name)
        run = pk.train(root, runs / f"{name}-context", folds=2, group_context=True, resume=True)
        single = run.predictor.predict(root, group=False).write_submission(runs / f"{name}-single.csv", overwrite=True)
        scores = [score_submission(name, path, test) for path in (single, run.path / "submission.csv")]
        print_row(name, float(getattr(run.predictor.group_context, "weight", 0)), *scores)


def compare_blends(data: Path, runs: Path, _: list[str]) -> None:
    root, test = prepare_competition(data, runs, "aptos")
    sources = [
        pk.train(root, runs / "aptos", resume=True),
        pk.train(root, runs / "weak", size=32, epochs=1, resume=True),
    ]
    results = dict(zip(["default", "one epoch at 32 px"], sources, strict=True))
    results["equal blend"] = pk.blend(sources, runs / "equal", overwrite=True)
    results["fitted blend"] = pk.blend(sources, runs / "fitted", weights="auto", overwrite=True)
    print_header("APTOS run", "Test score")
    for name, run in results.items():
        print_row(name, score_submission("aptos", run.path / "submission.csv", test))


PARTS = {"sites": compare_sites, "context": compare_context, "blend": compare_blends}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path, nargs="?", default=Path("runs"))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--datasets", nargs="+", default=["eyepacs", "hpa-fields", "knee", "odir"], help="for context")
    arguments = parser.parse_args()
    for part in arguments.parts:
        PARTS[part](arguments.data, arguments.runs, arguments.datasets)
