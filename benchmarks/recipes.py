"""Score the recipes on the test rows of five real data sets; or alternatives, by grouped cross-validation without them.

python -m benchmarks.recipes DATA RUNS [--alternatives [JSON ...]] [--datasets NAME ...] [--recipes NAME ...]

Runs are kept in RUNS, so the same command continues an interrupted one.
"""

import argparse
import json
import multiprocessing
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import proteinkappa as pk
from benchmarks.datasets import DATASET_NAMES, create_competition, score_other_cameras, score_submission
from benchmarks.measure import print_header, print_row

COMMON_ALTERNATIVES: list[dict[str, Any]] = [
    *({"lr": lr} for lr in (2e-4, 3e-4, 5e-4, 8e-4)),
    {"pool": "gem"},
    {"sampling": "balanced"},
]
ALTERNATIVES: dict[str, list[dict[str, Any]]] = {
    "fast": [
        *COMMON_ALTERNATIVES,
        {"arch": "resnet18.a1_in1k"},
        {"bs": 16},
        {"bs": 32},
        {"size": 128},
        {"size": 192},
        {"spread": (0, 1, 3)},
        {"normalise": "image"},
        {"augment": {"rotate": 0, "zoom": 0, "shift": 0}},
    ],
    "accurate": [*COMMON_ALTERNATIVES, {"arch": "convnext_pico.d1_in1k", "epochs": 10}, {"mixup": 0.4}],
}


@dataclass(frozen=True)
class Trial:
    dataset_name: str
    options: dict[str, Any]


def score_trial(data: Path, runs: Path, trial: Trial, *, use_test_labels: bool) -> list[object]:
    """Train as `trial` specifies, and return its row of the table."""
    name, options = trial.dataset_name, ", ".join(f"{option}={value}" for option, value in trial.options.items())
    with tempfile.TemporaryDirectory() as directory:
        root, test_labels = create_competition(data, name, Path(directory))
        run = pk.train(root, runs / re.sub(r"[^\w.]+", "-", f"{name} {options}"), resume=True, **trial.options)
    other_scores = dict(score_other_cameras(data, run)) if name == "aptos" else {}
    if use_test_labels:
        other_scores = {"test": score_submission(name, run.path / "submission.csv", test_labels)} | other_scores
    return [name, options, run.score, "; ".join(f"{rows} {score}" for rows, score in other_scores.items())]


def list_trials(name: str, recipe: str, arguments: argparse.Namespace) -> list[Trial]:
    """`recipe` with each seed; or beside each of its alternatives, on the same folds."""
    if arguments.alternatives is not None:
        fold_count = 2 if name == "yeast" else 3  # Each yeast protein has two training fields
        changes: list[dict[str, Any]] = [{}, *(arguments.alternatives or ALTERNATIVES.get(recipe, COMMON_ALTERNATIVES))]
        return [Trial(name, {"recipe": recipe, "folds": fold_count, **each}) for each in changes]
    split = {"valid_share": arguments.valid_share} if arguments.valid_share else {}
    seeds = arguments.seeds or range(3 if recipe == "fast" else 1)
    return [Trial(name, {"recipe": recipe, **split, "seed": seed}) for seed in seeds]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path, nargs="?", default=Path("runs"))
    parser.add_argument(
        "--alternatives",
        nargs="*",
        type=json.loads,
        metavar="JSON",
        help="""compare each recipe with changes to it, such as '{"epochs": 5}'; a built-in list by default""",
    )
    parser.add_argument("--datasets", nargs="+", choices=DATASET_NAMES, default=DATASET_NAMES)
    parser.add_argument(
        "--recipes", nargs="+", choices=["fast", "accurate", "best", "reference"], default=["fast", "accurate"]
    )
    parser.add_argument("--seeds", nargs="+", type=int, help="by default three for fast, and one for accurate")
    parser.add_argument("--valid-share", type=float, help="train one model with this validation share")
    parser.add_argument("--workers", type=int, default=1, help="the number of processes that share the device")
    arguments = parser.parse_args()
    trials = [
        trial
        for recipe in arguments.recipes
        for name in arguments.datasets
        for trial in list_trials(name, recipe, arguments)
    ]
    score = partial(score_trial, arguments.data, arguments.runs, use_test_labels=arguments.alternatives is None)
    print_header("Data set", "Options", "Validation score", "Other rows")
    with ProcessPoolExecutor(arguments.workers, multiprocessing.get_context("spawn")) as executor:
        for cells in executor.map(score, trials):
            print_row(*cells)
