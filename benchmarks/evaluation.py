"""Interval coverage, calibration, label errors, out-of-distribution rates and ONNX export.

python -m benchmarks.evaluation intervals DATA [--repeats 200]
python -m benchmarks.evaluation calibration DATA RUNS
python -m benchmarks.evaluation label-issues DATA RUNS
python -m benchmarks.evaluation out-of-distribution DATA RUNS
python -m benchmarks.evaluation export DATA RUNS

RUNS holds two APTOS runs with default settings, which are trained if absent: `clean`, on one split, and `corrupted`,
on five folds. `label-issues` needs cleanlab, which is not a dependency of the package.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

import proteinkappa as pk
from benchmarks.measure import PROTEINKAPPA, measure_command, print_header, print_row
from proteinkappa.base.arrays import Array
from proteinkappa.decisions.calibration import fit_grade_calibrator
from proteinkappa.decisions.differences import estimate_f1_difference, estimate_kappa_difference
from proteinkappa.decisions.estimates import Estimate, cross_fit_rows
from proteinkappa.decisions.reliability import compute_calibration_error, convert_to_binary_outcomes

ROW_COUNTS, GROUP_COUNTS = (300, 1000, 3100), (3, 5, 10, 19)
APTOS_PREVALENCE = (0.49, 0.10, 0.27, 0.05, 0.09)


def measure_coverage(simulate: Callable[[np.random.Generator], Estimate], true_value: float, repeats: int) -> str:
    """The fraction of simulated intervals that contain `true_value`, and their mean width."""
    estimates = [simulate(np.random.default_rng(1000 + seed)) for seed in range(repeats)]
    low, high = np.array([(estimate.low, estimate.high) for estimate in estimates]).T
    return f"{np.mean((low <= true_value) & (true_value <= high)):.1%}, {np.mean(high - low):.3f}"


def create_hpa_populations(data: Path) -> Iterator[tuple[str, Array, Array]]:
    """A name, decisions and targets: real models on their validation rows, then simulated ones on all HPA labels."""
    models = dict(np.load(data / "scores/hpa-validation.npz"))
    targets = models.pop("targets").astype(bool)
    for name, probabilities in models.items():
        yield name, pk.fit_thresholds(probabilities, targets).predict(probabilities), targets
    targets = pd.read_csv(data / "labels/hpa2018-train.csv").Target.str.get_dummies(" ").to_numpy(bool)
    prevalence, rng = targets.mean(0), np.random.default_rng(0)
    recalls = {f"recall {recall}": np.full(28, recall) for recall in (0.2, 0.5, 0.7, 0.95)}
    for name, recall in {**recalls, "rare classes missed": 0.6 * (prevalence > 0.01)}.items():
        false_positive_rate = (recall > 0) * (1 - recall) * prevalence / (1 - prevalence)
        yield name, rng.random(targets.shape) < np.where(targets, recall, false_positive_rate), targets


def estimate_on_sample(
    estimate: Callable[..., Estimate], population: list[Array], row_count: int, rng: np.random.Generator
) -> Estimate:
    """Apply `estimate` to `row_count` rows drawn with replacement from each array of `population`."""
    rows = rng.integers(len(population[0]), size=row_count)
    return estimate(*(array[rows] for array in population))


def measure_f1_intervals(data: Path, repeats: int) -> None:
    """Print the coverage of macro F1, and of the paired difference between two real models."""
    populations = {name: arrays for name, *arrays in create_hpa_populations(data)}
    populations["vgg16 minus resnet34"] = [populations["vgg16"][0], *populations["resnet34"]]
    print_header("Model", "Population value", *(f"{count} rows" for count in ROW_COUNTS))
    for name, arrays in populations.items():
        estimate: Callable[..., Estimate] = estimate_f1_difference if len(arrays) == 3 else pk.estimate_f1
        value = estimate(*arrays).value
        samplers = [partial(estimate_on_sample, estimate, arrays, count) for count in ROW_COUNTS]
        print_row(name, f"{value:.3f}", *(measure_coverage(sampler, value, repeats) for sampler in samplers))


def simulate_grouped_grades(
    estimate: Callable[..., Estimate], noises: list[float], group_count: int, rng: np.random.Generator
) -> Estimate:
    """Apply `estimate` to one model per entry of `noises`; each group has its own size, bias and noise level."""
    groups = np.repeat(np.arange(group_count), rng.integers(10, 70, group_count))
    grades = rng.choice(5, len(groups), p=APTOS_PREVALENCE)
    bias, scale = rng.normal(0, 0.4, group_count)[groups], rng.lognormal(0, 0.4, group_count)[groups]
    scores = [grades + noise * (bias + scale * rng.normal(size=len(groups))) for noise in noises]
    return estimate(*(column.round().clip(0, 4) for column in scores), grades, groups=groups)


def measure_kappa_intervals(repeats: int) -> None:
    """Print the coverage of kappa, and of a paired difference, with few groups."""
    print_header("Model", "Population value", *(f"{count} groups" for count in GROUP_COUNTS))
    cases = {"strong": [0.5], "weak": [1.5], "paired difference": [0.5, 0.6]}
    for name, noises in cases.items():
        simulate = partial(
            simulate_grouped_grades, estimate_kappa_difference if noises[1:] else pk.estimate_kappa, noises
        )
        value = simulate(20_000, np.random.default_rng(0)).value
        print_row(
            name,
            f"{value:.3f}",
            *(measure_coverage(partial(simulate, count), value, repeats) for count in GROUP_COUNTS),
        )


def write_corrupted_labels(source: Path, destination: Path, count: int = 60, seed: int = 0) -> list[str]:
    """Copy an APTOS label table with `count` grades changed by two or more, and return their ids."""
    table, rng = pd.read_csv(source, dtype={"id_code": str}), np.random.default_rng(seed)
    rows = rng.choice(len(table), count, replace=False)
    for index in rows:
        distant = np.flatnonzero(np.abs(np.arange(5) - table.diagnosis[index]) >= 2)
        table.loc[index, "diagnosis"] = rng.choice(distant)
    table.to_csv(destination, index=False)
    return list(table.id_code[rows])


def train_if_absent(data: Path, run_directory: Path, label_table: Path, fold_count: int | None = None) -> Path:
    """`run_directory`, after a default run on `label_table` unless it holds a finished run."""
    if not (run_directory / "summary.json").exists():
        pk.train(label_table, run_directory, images=data / "aptos/train_images", folds=fold_count)
    return run_directory


def measure_calibration(data: Path, run_directory: Path) -> None:
    """Print each boundary's expected calibration error on the APTOS test photographs."""
    table = pd.read_csv(data / "aptos-test-grades.csv", dtype={"id_code": str})
    paths = [data / f"aptos/test_images/{name}.jpg" for name in table.id_code]
    probabilities = pk.load_predictor(run_directory).predict(paths).probabilities
    predicted, outcomes = convert_to_binary_outcomes(probabilities, table.diagnosis)
    print_header("Grade or worse", "ECE, 10 bins", "ECE, 15 bins")
    for grade, columns in enumerate(zip(predicted.T, outcomes.T, strict=True), 1):
        print_row(grade, *(f"{compute_calibration_error(*columns, bin_count=count):.3f}" for count in (10, 15)))


def measure_label_issues(run_directory: Path, corrupted_ids: list[str]) -> None:
    """Print how many of `corrupted_ids` are in the first rows of `label-issues.csv`, and of cleanlab's rankings."""
    rank, regression = (import_module(f"cleanlab.{name}") for name in ("rank", "regression.rank"))
    with np.load(run_directory / "held-out.npz") as arrays:
        ids, outputs, grades, groups = (arrays[name] for name in ("ids", "outputs", "targets", "units"))
    probabilities = cross_fit_rows(partial(fit_grade_calibrator, n_grades=5), outputs, grades, groups)
    qualities = {
        method: rank.get_label_quality_scores(grades.astype(int), probabilities, method=method)
        for method in ("self_confidence", "normalized_margin")
    }
    for method in ("outre", "residual"):
        qualities[method] = regression.get_label_quality_scores(grades, outputs, method=method)
    rankings = {"label-issues.csv": pd.read_csv(run_directory / "label-issues.csv", dtype=str).iloc[:, 0].to_numpy()}
    rankings |= {f"cleanlab {method}": ids[np.argsort(quality)] for method, quality in qualities.items()}
    print_header("Ranking", "In the first 60", "In the first 120")
    for name, ranking in rankings.items():
        print_row(name, *(np.isin(ranking[:count], corrupted_ids).sum() for count in (60, 120)))


def write_blurred_images(paths: list[Path], output_directory: Path, sigma: float) -> list[Path]:
    """Write each image of `paths` after a Gaussian blur of `sigma` pixels, and return the new paths."""
    output_paths = [output_directory / f"{path.stem}-{sigma}.png" for path in paths]
    for path, output_path in zip(paths, output_paths, strict=True):
        cv2.imwrite(str(output_path), cv2.GaussianBlur(np.asarray(cv2.imread(str(path))), (0, 0), sigma))
    return output_paths


def measure_outlier_rates(data: Path, run_directory: Path, image_count: int) -> None:
    """Print the fraction flagged of all APTOS test photographs, and of `image_count` images of each other set."""

    def list_images(directory: str) -> list[Path]:
        paths = sorted((data / directory).iterdir())
        return paths[:: max(1, len(paths) // image_count)][:image_count]

    predictor = pk.load_predictor(run_directory)
    with tempfile.TemporaryDirectory() as temporary:
        image_sets = {"APTOS test": sorted((data / "aptos/test_images").iterdir())}
        image_sets |= {name: list_images(name) for name in ("knee/train_images", "cell-lines/train", "idrid/images")}
        for sigma in (3, 5, 8):
            image_sets[f"blur {sigma}"] = write_blurred_images(list_images("aptos/test_images"), Path(temporary), sigma)
        print_header("Images", "Count", "Flagged")
        for name, paths in image_sets.items():
            print_row(name, len(paths), f"{np.mean(predictor.predict(paths).is_out_of_distribution):.1%}")


def measure_export(data: Path, run_directory: Path, image_count: int) -> None:
    """Print the median time to predict one image from a cold start, and the largest difference from torch's scores."""
    paths = sorted((data / "aptos/test_images").iterdir())[:image_count]
    expected = pk.load_predictor(run_directory).predict(paths).scores
    print_header("Predictor", "Seconds for one image", "Largest difference")
    with tempfile.TemporaryDirectory() as temporary:
        onnx_file, output = Path(temporary) / "model.onnx", Path(temporary) / "submission.csv"
        measure_command(PROTEINKAPPA, "export", run_directory, "--out", onnx_file)
        for name, model in {"torch": run_directory, "ONNX": onnx_file}.items():
            durations = [
                measure_command(PROTEINKAPPA, "predict", model, paths[0], "--out", output).seconds for _ in range(3)
            ]
            difference = np.abs(pk.load_predictor(model).predict(paths).scores - expected).max()
            print_row(name, sorted(durations)[1], float(difference))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", choices=["intervals", "calibration", "label-issues", "out-of-distribution", "export"])
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path, nargs="?", default=Path("runs"))
    parser.add_argument("--repeats", type=int, default=200, help="simulated samples for each table cell")
    parser.add_argument("--image-count", type=int, default=100, help="the number of images of each set")
    arguments = parser.parse_args()
    data, runs, labels = arguments.data, arguments.runs, arguments.data / "aptos/train.csv"
    match arguments.target:
        case "intervals":
            measure_f1_intervals(data, arguments.repeats)
            measure_kappa_intervals(arguments.repeats)
        case "calibration":
            measure_calibration(data, train_if_absent(data, runs / "clean", labels))
        case "out-of-distribution":
            measure_outlier_rates(data, train_if_absent(data, runs / "clean", labels), arguments.image_count)
        case "export":
            measure_export(data, train_if_absent(data, runs / "clean", labels), arguments.image_count)
        case "label-issues":
            runs.mkdir(parents=True, exist_ok=True)
            corrupted_ids = write_corrupted_labels(labels, runs / "corrupted.csv")
            measure_label_issues(train_if_absent(data, runs / "corrupted", runs / "corrupted.csv", 5), corrupted_ids)


if __name__ == "__main__":
    main()
