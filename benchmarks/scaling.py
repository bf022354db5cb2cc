"""Time and memory of the other features on synthetic data, at two sizes that differ by a factor of ten.

python -m benchmarks.scaling [--parts features duplicates hpa]
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

import proteinkappa as pk
from benchmarks.files import make_files
from benchmarks.measure import PROTEINKAPPA, Measurement, measure_command, print_header, print_row, time_call
from proteinkappa.base.arrays import Array
from proteinkappa.datasets.duplicates import find_duplicates
from proteinkappa.images.cache import ImageStore
from proteinkappa.images.reading import Files, ImageSpec

# With this model, the measurements are of the pipeline and not of the backbone.
TINY_FLAGS = ["--arch", "test_resnet", "--no-pretrained", "--epochs", "1", "--tta", "none"]


def measure_notebook_cell(code: str, cache: Path) -> Measurement:
    """Measure `code` as an IPython cell, including the interpreter's start."""
    cell = f"import proteinkappa as pk; {code}"
    script = f"import execnb.shell as s; shell = s.CaptureShell(); shell.run({cell!r}); assert not shell.exc"
    return measure_command(sys.executable, "-c", script, cache=cache)


def measure_commands(data: Path, other_data: Path, directory: Path) -> dict[str, object]:
    cache, run, blend, output = (directory / name for name in ("cache", "run", "blend", "submission.csv"))
    command, image = partial(measure_command, PROTEINKAPPA, cache=cache), data / "test_images/te00000.png"
    onnx_file = directory / "model.onnx"
    return {
        "`--help`": command("--help"),
        "`audit`, cold": command("audit", data),
        "`audit`, warm": command("audit", data),
        "`pk.audit` in a notebook, warm": measure_notebook_cell(f"pk.audit({str(data)!r})", cache),
        "`cache`": command("cache"),
        "`train --folds 2`, one epoch": command("train", data, "--out", run, "--folds", 2, "--size", 32, *TINY_FLAGS),
        "`blend`": command("blend", run, run, "--out", blend),
        "`predict`, four models, a tenth of the rows": command("predict", blend, data, "--out", output),
        "`predict`, one image": command("predict", blend, image, "--out", directory / "one.csv"),
        "`evaluate`, two models, as many other rows": command("evaluate", run, other_data),
        "`evaluate --per-group --by`": command("evaluate", run, other_data, "--per-group", "--by", "site"),
        "`recalibrate`, as many other rows": command("recalibrate", run, other_data, "--out", directory / "adapted"),
        "`blend --weights auto`": command("blend", run, run, "--weights", "auto", "--out", directory / "auto"),
        "`train --weights --group-context`, one epoch": command(
            "train", data, "--out", directory / "next", "--weights", run, "--size", 32, "--group-context", *TINY_FLAGS
        ),
        "`compare`": command("compare", run, blend),
        "`export`": command("export", run, "--out", onnx_file),
        "`predict`, one image, ONNX": command("predict", onnx_file, image, "--out", directory / "onnx.csv"),
        "`predict`, one image, in a notebook": measure_notebook_cell(
            f"pk.load_predictor({str(blend)!r}).predict({str(image)!r})", cache
        ),
    }


def time_calls(data: Path, directory: Path, row_count: int) -> dict[str, object]:
    """Time Python calls, after `measure_commands` has filled `directory`."""
    rng, predictor = np.random.default_rng(0), pk.load_predictor(directory / "blend")
    targets = rng.random((10 * row_count, 28)) < np.geomspace(0.4, 0.0004, 28)
    probabilities = (targets + 2 * rng.random(targets.shape)) / 3
    calls: dict[str, Callable[[], object]] = {
        "Python: one image, loaded": partial(predictor.predict, data / "test_images/te00000.png"),
        "Python: `ordinal_dls`, warm": partial(pk.ordinal_dls, data, size=32, cache_dir=directory / "cache"),
        "Python: `make_folds`, 28 classes, ten times the rows": partial(pk.make_folds, targets),
        "Python: cross-fitted F1 with an interval, the same rows": lambda: pk.estimate_f1(
            pk.cross_fit(pk.fit_thresholds, probabilities, targets), targets
        ),
    }
    calls["Python: `ordinal_dls`, warm"]()  # The cached duplicates are those of the training and test images together
    return {name: f"{time_call(call):.2f} s" for name, call in calls.items()}


def benchmark_features(directory: Path) -> None:
    columns = []
    for row_count in (3_000, 30_000):
        data = pk.make_graded(directory / str(row_count) / "data", row_count, row_count // 10)
        other_data = pk.make_graded(data.with_name("other"), row_count, 1, seed=1)
        for path in (data / "train.csv", other_data / "train.csv"):
            table = pd.read_csv(path)
            table.assign(patient=table.index // 2, site=table.index // 2 % 4).to_csv(path, index=False)
        columns.append(measure_commands(data, other_data, data.parent) | time_calls(data, data.parent, row_count))
    print_header("Feature", "3,000 images", "30,000 images")
    for name in columns[0]:
        print_row(name, *(column[name] for column in columns))


class TextureStore(ImageStore):
    """Random textures, of which every hundredth is a resampled and brighter duplicate of the previous one."""

    def get(self, files: Files) -> Array:
        index = int(str(files))
        is_duplicate = index % 100 == 1
        texture = np.random.default_rng(index - is_duplicate).integers(200, size=(40, 40), dtype=np.uint8)
        image = cv2.resize(texture, (64, 64), interpolation=cv2.INTER_CUBIC)
        return (cv2.resize(cv2.resize(image, (45, 45)), (64, 64)) + 20 if is_duplicate else image)[None]


def benchmark_duplicates(directory: Path) -> None:
    print_header("Decoded images", "Seconds", "True duplicates found", "False pairs")
    for count in (10_000, 100_000):
        start_time = time.perf_counter()
        pairs = find_duplicates(TextureStore(ImageSpec(64, 1), cache="memory"), list(map(str, range(count))))
        seconds = time.perf_counter() - start_time
        true_count = sum(first % 100 == 0 and second == first + 1 for first, second in pairs)
        print_row(count, seconds, f"{true_count} of {count // 100}", len(pairs) - true_count)


def benchmark_hpa(directory: Path) -> None:
    print_header("One epoch, 512 px files read at 256 px, 28 classes", "Time, peak memory")
    for row_count in (3_100, 31_000):
        data = make_files(directory / f"hpa-{row_count}", "rgby", row_count)
        flags = ["--out", data / "run", "--no-duplicates", *TINY_FLAGS]  # The generated files are all duplicates
        print_row(row_count, measure_command(PROTEINKAPPA, "train", data, *flags, cache=directory / "cache"))


PARTS = {"features": benchmark_features, "duplicates": benchmark_duplicates, "hpa": benchmark_hpa}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    for part in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as temporary:
            PARTS[part](Path(temporary))
