"""Predict single cells with a model of whole fields, on 4 x 4 mosaics that each hold two of the nine cell lines.

python -m benchmarks.cells DATA RUNS
"""

import argparse
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd

import proteinkappa as pk
from benchmarks.datasets import read_table
from benchmarks.measure import print_header, print_row

CHANNELS, CELL_SIDE, GRID_SIDE = ("red", "yellow", "blue"), 64, 4


def write_mosaics(source: Path, cells: pd.DataFrame, directory: Path, count: int) -> pd.DataFrame:
    """Write `count` mosaics of `cells` into `directory`. Return the id, the cell number and the line of each tile."""
    rng, tiles = np.random.default_rng(0), []
    directory.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        lines = rng.choice(cells.Target.unique(), 2, replace=False)
        chosen = pd.concat([cells[cells.Target == line].sample(8, replace=True, random_state=rng) for line in lines])
        chosen, id = chosen.sample(frac=1, random_state=rng), f"{directory.name}{number:03}"
        for channel in CHANNELS:
            planes: list[Any] = [cv2.imread(str(source / f"{each}_{channel}.png"), 0) for each in chosen.Id]
            rows = [np.hstack(planes[start : start + GRID_SIDE]) for start in range(0, len(planes), GRID_SIDE)]
            cv2.imwrite(str(directory / f"{id}_{channel}.png"), np.vstack(rows))
        tiles += [(id, cell, line) for cell, line in enumerate(chosen.Target, 1)]
    return pd.DataFrame(tiles, columns=["id", "cell", "line"])


def create_mosaic_data(data: Path, root: Path) -> pd.DataFrame:
    """Write training and test mosaics of disjoint cells, and the test masks. Return the test tiles."""
    cells = read_table(data / "cell-lines/train.csv").sample(frac=1, random_state=0)
    train = write_mosaics(data / "cell-lines/train", cells[300:], root / "train", 240)
    test = write_mosaics(data / "cell-lines/train", cells[:300], root / "test", 40)
    train.groupby("id").line.agg(lambda lines: " ".join(sorted(set(lines)))).rename("labels").to_csv(root / "train.csv")
    mask = np.kron(np.arange(1, GRID_SIDE**2 + 1).reshape(GRID_SIDE, -1), np.ones((CELL_SIDE,) * 2)).astype(np.uint16)
    (root.parent / "masks").mkdir(exist_ok=True)
    for id in test.id.unique():
        cv2.imwrite(str(root.parent / f"masks/{id}_cp_masks.png"), mask)
    return test


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path, nargs="?", default=Path("runs"))
    arguments = parser.parse_args()
    root = arguments.runs / "mosaics/data"
    tiles = create_mosaic_data(arguments.data, root)
    predictor = pk.train(root, root.parent / "run", label_sep=" ", resume=True).predictor
    print_header("Scores", "Cells whose line is on top")
    for name, predictions, keys in [
        ("The field's", predictor.predict(root), ["id"]),
        ("`predict_cells`", predictor.predict_cells(root, root.parent / "masks"), ["id", "cell"]),
    ]:
        rows = tiles.merge(predictions.to_frame(), on=keys)
        print_row(name, float((rows[list(predictor.labels.names)].idxmax(axis=1) == rows.line).mean()))
