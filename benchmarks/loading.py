"""Measure the CPU time of `load_samples`, and optionally of `audit`, against the row count.

python benchmarks/loading.py [--rows 30000 300000] [--layouts flat nested channels classes] [--audit]

For loading, the images are hard links to a few files. With --audit, each is a distinct 16 x 16 PNG, since the
search for duplicates depends on the content.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
import numpy as np

import proteinkappa as pk

LAYOUTS = ("flat", "nested", "channels", "classes")
MAX_LINK_COUNT = 30_000  # File systems limit the hard links to one file


def get_names(layout: str, row: int) -> tuple[str, list[str]]:
    """Return the id and the file names of `row`."""
    patient, side = f"p{row // 2}", ("left", "right")[row % 2]
    id = f"{patient}/{side}.png" if layout == "nested" else f"{patient}_{side}"
    names = {
        "flat": [f"{id}.png"],
        "nested": [id],
        "channels": [f"{id}_red.png", f"{id}_green.png"],
        "classes": [f"{row % 5}/{id}.png"],
    }
    return id, names[layout]


def write_dataset(root: Path, layout: str, row_count: int, *, distinct: bool) -> None:
    """Write `row_count` samples under `root`, with a label table unless `layout` is class directories."""
    generator, lines, source = np.random.default_rng(0), ["id,grade"], root
    for row in range(row_count):
        id, names = get_names(layout, row)
        lines.append(f"{id},{row % 5}")
        for path in (root / "train" / name for name in names):
            path.parent.mkdir(parents=True, exist_ok=True)
            if distinct or row % (MAX_LINK_COUNT // 2) == 0:
                cv2.imwrite(str(source := path), generator.integers(256, size=(16, 16), dtype=np.uint8))
            else:
                os.link(source, path)
    if layout != "classes":
        (root / "train.csv").write_text("\n".join(lines))


def measure_cpu_time(function: Callable[[], object]) -> float:
    """Return the CPU seconds that this process spends in `function`."""
    start = time.process_time()
    function()
    return time.process_time() - start


def main() -> None:
    """Print one line per layout and row count."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[30_000, 300_000])
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    parser.add_argument("--audit", action="store_true")
    arguments = parser.parse_args()
    for layout in arguments.layouts:
        for row_count in arguments.rows:
            with tempfile.TemporaryDirectory() as directory:
                root = Path(directory) / "data"
                write_dataset(root, layout, row_count, distinct=arguments.audit)
                steps: dict[str, Callable[[], object]] = {"load_samples": partial(pk.load_samples, root)}
                if arguments.audit:
                    steps["audit"] = partial(pk.audit, root, cache_dir=Path(directory) / "cache")
                for name, function in steps.items():
                    seconds = measure_cpu_time(function)
                    per_row = seconds / row_count * 1e6
                    print(
                        f"{layout:9}{row_count:>9,} rows  {name:13}{seconds:7.1f} s {per_row:6.0f} us/row", flush=True
                    )


if __name__ == "__main__":
    main()
