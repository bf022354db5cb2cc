"""Stock fastai and `proteinkappa train`, from a directory to a submission, each in its own process.

python -m benchmarks.commands DATA [--datasets NAME ...] [--pipelines NAME ...] [OPTION ...]

Other options, such as `--precision auto`, go to `proteinkappa train`, which otherwise runs in fp32.
"""

import argparse
import tempfile
from pathlib import Path

import proteinkappa as pk
from benchmarks.datasets import DATASET_NAMES, create_competition, score_other_cameras, score_submission
from benchmarks.measure import PROTEINKAPPA, Measurement, measure_command, measure_module, print_header, print_row

PIPELINES = ["stock", "tuned", "fast", "accurate", "best", "reference"]


def measure_pipeline(pipeline: str, name: str, root: Path, output_directory: Path, options: list[str]) -> Measurement:
    """Run `pipeline` on the competition directory `root` with an empty cache."""
    if pipeline in ("stock", "tuned"):
        output_directory.mkdir()
        baseline = name if pipeline == "stock" else f"{name}-tuned"
        return measure_module("baseline", baseline, root, output_directory / "submission.csv")
    arguments = ["--out", output_directory, "--recipe", pipeline, "--precision", "fp32", *options]
    return measure_command(PROTEINKAPPA, "train", root, *arguments, cache=output_directory.with_suffix(".cache"))


def compare_pipelines(data: Path, name: str, pipelines: list[str], directory: Path, options: list[str]) -> None:
    root, test_labels = create_competition(data, name, directory / name)
    for pipeline in pipelines:
        if pipeline == "tuned" and name != "aptos":
            continue
        measurement = measure_pipeline(pipeline, name, root, directory / pipeline, options)
        print_row(
            name, pipeline, measurement, score_submission(name, directory / pipeline / "submission.csv", test_labels)
        )
        if name == "aptos" and pipeline in pk.RECIPES:
            for camera, score in score_other_cameras(data, pk.Run(directory / pipeline)):
                print_row(f"{name}, tested on {camera}", pipeline, "", score)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--datasets", nargs="+", choices=DATASET_NAMES, default=DATASET_NAMES)
    parser.add_argument("--pipelines", nargs="+", choices=PIPELINES, default=["stock", "fast"])
    arguments, train_options = parser.parse_known_args()
    print_header("Data set", "Pipeline", "Time, peak memory", "Test score")
    for name in arguments.datasets:
        with tempfile.TemporaryDirectory() as temporary:
            compare_pipelines(arguments.data, name, arguments.pipelines, Path(temporary), train_options)
