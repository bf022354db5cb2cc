"""Batches of patches from synthetic 2,048 px RGBY files, beside plain fastai, and memory by the number of fields.

python -m benchmarks.patches [--row-counts N ...]
"""

import argparse
import json
import random
import tempfile
import threading
import time
from functools import partial
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

from benchmarks.files import make_files
from benchmarks.measure import measure_module, print_header, print_row

SIDE, PATCH_SIDE, BATCH_SIZE = 2048, 512, 16


def read_patch(stem: str, channels: list[str]) -> Any:
    from benchmarks.baseline import read_channels

    top, left = (random.randrange(SIDE - PATCH_SIDE) for _ in range(2))
    return read_channels(stem, channels, SIDE)[:, top : top + PATCH_SIDE, left : left + PATCH_SIDE]


def create_loader(library: str, root: Path) -> Any:
    """Patches with flips, at the files' own resolution."""
    import pandas as pd
    from fastai.vision import all as fastai

    import proteinkappa as pk

    if library == "proteinkappa":
        return pk.rgby_dls(
            root, size=SIDE, patch_size=PATCH_SIDE, bs=BATCH_SIZE, augment="patches", duplicates=False
        ).train
    read = partial(read_patch, channels=["red", "green", "blue", "yellow"])
    block = fastai.DataBlock(
        blocks=(fastai.TransformBlock(type_tfms=read, batch_tfms=fastai.IntToFloatTensor), fastai.MultiCategoryBlock),
        get_x=fastai.ColReader("Id", pref=root / "train"),
        get_y=fastai.ColReader("Target", label_delim=" "),
        splitter=fastai.RandomSplitter(0.1, seed=0),
        batch_tfms=[fastai.Dihedral(p=1), fastai.Normalize()],
    )
    return block.dataloaders(pd.read_csv(root / "train.csv", dtype=str), bs=BATCH_SIZE, num_workers=2).train


def track_private_memory(peak_mb: list[float]) -> None:
    """Record the peak of anonymous memory. The cache's mapped pages do not count, since the system can drop them."""
    while True:
        lines = Path("/proc/self/status").read_text().splitlines()
        peak_mb[0] = max(peak_mb[0], next(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) / 1024)
        time.sleep(0.05)


def measure_loader(library: str, root: Path) -> dict[str, float]:
    """The seconds until the loader exists, and the patches per second of twenty batches."""
    threading.Thread(target=track_private_memory, args=(peak_mb := [0.0],), daemon=True).start()
    start_time = time.perf_counter()
    loader, ready_time = create_loader(library, root), time.perf_counter()
    batches = islice(chain.from_iterable(repeat(loader)), 20)
    rate = sum(len(batch[0]) for batch in batches) / (time.perf_counter() - ready_time)
    return {"setup": ready_time - start_time, "rate": rate, "memory": peak_mb[0]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--row-counts", nargs="+", type=int, default=[100, 400])
    parser.add_argument("--probe", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.probe:
        print("\n" + json.dumps(measure_loader(arguments.probe[0], Path(arguments.probe[1]))))
        raise SystemExit
    print_header("Fields", "Library", "Setup seconds", "Patches per second", "Peak MB of the main process")
    for row_count in arguments.row_counts:
        with tempfile.TemporaryDirectory() as temporary:
            root = make_files(Path(temporary, "data"), "fields", row_count)
            for library in ("proteinkappa", "fastai"):
                output = measure_module("patches", "--probe", library, root, cache=Path(temporary, "cache")).output
                print_row(row_count, library, *json.loads(output.splitlines()[-1]).values())
