"""Loaders, epochs and prediction beside plain fastai, on synthetic full-size files. It needs no network or weights.

python -m benchmarks.pipeline [--device cuda] [--parts loader epoch predict] [--cudnn-autotuning]
"""

import argparse
import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.files import make_files
from benchmarks.measure import measure_module, print_header, print_row


@dataclass(frozen=True)
class Workload:
    row_counts: dict[str, int]  # By file type
    arch: str
    bs: int


CPU_WORKLOADS = {
    "loader": Workload({"rgby": 1000, "png": 200, "jpg": 400}, "", 16),
    "epoch": Workload({"rgby": 160, "png": 160}, "resnet34", 16),
    "predict": Workload({"rgby": 64, "png": 64}, "convnext_atto", 16),
}
GPU_WORKLOADS = {
    "epoch": Workload({"rgby": 4000, "png": 1600}, "resnet34", 64),
    "predict": Workload({"rgby": 2000, "png": 400}, "resnet34", 16),
}


def compare_throughput(part: str, workload: Workload, directory: Path, probe_flags: list[str]) -> None:
    """Print the images per second of both libraries, each measured in its own process."""
    for file_type, row_count in workload.row_counts.items():
        root = make_files(directory / f"{part}-{file_type}", file_type, row_count)
        arguments = [root, "--arch", workload.arch, "--bs", workload.bs, *probe_flags]
        measurements = [
            measure_module("probes", part, library, *arguments, cache=directory / "cache")
            for library in ("proteinkappa", "fastai")
        ]
        rates, baseline_rates = (json.loads(each.output.splitlines()[-1]) for each in measurements)
        peak_mb = ", ".join(f"{each.peak_mb:,.0f}" for each in measurements)
        for name, rate in rates.items():
            comparison = [baseline_rates[name], rate / baseline_rates[name]] if name in baseline_rates else ["", ""]
            print_row(f"{part}: {name}", file_type, rate, *comparison, peak_mb)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--parts", nargs="+", choices=CPU_WORKLOADS)
    parser.add_argument("--cudnn-autotuning", action="store_true", help="set torch.backends.cudnn.benchmark")
    arguments = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:4])  # Kaggle has four cores; the probes inherit this
    os.environ["OMP_NUM_THREADS"] = str(len(os.sched_getaffinity(0)))
    workloads = CPU_WORKLOADS if arguments.device == "cpu" else GPU_WORKLOADS
    flags = ["--device", arguments.device, *["--cudnn-autotuning"] * arguments.cudnn_autotuning]
    print_header("Images per second", "Files", "proteinkappa", "fastai", "Ratio", "Peak MB (proteinkappa, fastai)")
    with tempfile.TemporaryDirectory() as temporary:
        for part in arguments.parts or workloads:
            compare_throughput(part, (CPU_WORKLOADS | workloads)[part], Path(temporary), flags)
