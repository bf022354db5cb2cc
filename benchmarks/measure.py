"""Measure commands and calls, and print the results as Markdown tables."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

PROTEINKAPPA = str(Path(sys.executable).with_name("proteinkappa"))


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_mb: float
    output: str

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.peak_mb:,.0f} MB"


# A child process inherits its parent's peak memory, so a small intermediate process starts and measures the command.
LAUNCHER = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
status = subprocess.call(sys.argv[1:])
print("\\n", time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024, end="")
sys.exit(status)
"""


def measure_command(*command: object, cache: Path | None = None) -> Measurement:
    """The wall time of `command`, and the peak memory of its largest process."""
    environment = os.environ | ({"PROTEINKAPPA_CACHE": str(cache)} if cache else {})
    arguments = [sys.executable, "-c", LAUNCHER, *map(str, command)]
    process = subprocess.run(arguments, capture_output=True, text=True, env=environment)
    if process.returncode:
        raise SystemExit(f"{command} failed:\n{process.stderr[-3000:]}")
    output, seconds, peak_mb = process.stdout.rsplit(" ", 2)
    return Measurement(float(seconds), float(peak_mb), output.strip())


def measure_module(name: str, *arguments: object, cache: Path | None = None) -> Measurement:
    """Measure the benchmark module `name`."""
    return measure_command(sys.executable, "-m", f"benchmarks.{name}", *arguments, cache=cache)


def time_call(function: Callable[[], object], repeats: int = 1) -> float:
    """The median wall time of `repeats` calls of `function`, in seconds."""
    durations = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)


def print_row(*cells: object) -> None:
    """Print one row of a Markdown table."""
    print("|", " | ".join(f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def print_header(*cells: str) -> None:
    """Start a Markdown table."""
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))
