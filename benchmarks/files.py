"""Synthetic files at the sizes of the real competitions'."""

import os
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

from proteinkappa.base.threads import map_with_prefetch
from proteinkappa.datasets.synthetic import STRUCTURES, draw_cells, draw_eye
from proteinkappa.images.reading import RGBY

DISTINCT_COUNT = 64  # Further rows are hard links, which take as long to decode and use no disk space
PHOTO_HEIGHTS = {"png": 1736, "jpg": 2848}


CHANNEL_SIDES = {"rgby": 512, "fields": 2048}


def _write_sample(file_type: str, stem: Path, index: int) -> None:
    rng = np.random.default_rng(index)
    if file_type in CHANNEL_SIDES:
        for name, plane in zip(RGBY, draw_cells([list(STRUCTURES)[index % 6]], 512, rng), strict=True):
            tiled = np.tile(plane, (CHANNEL_SIDES[file_type] // 512,) * 2)
            cv2.imwrite(f"{stem}_{name}.png", np.where(tiled > 12, tiled, 0))
    else:
        height = PHOTO_HEIGHTS[file_type]
        eye = cv2.resize(draw_eye(index % 5, 256, rng), (height * 7 // 5, height))
        noise = rng.integers(4, size=(*eye.shape[:2], 1), dtype=np.uint8) * (eye > 0)
        cv2.imwrite(
            f"{stem}.{file_type}", cv2.add(eye, noise)[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 80] * (file_type == "jpg")
        )


def make_files(root: Path, file_type: str, row_count: int) -> Path:
    """A training directory of `rgby` samples or larger `fields` with 28 classes, or of `png` or `jpg` photographs."""
    directory, ids = (
        root / ("train" if file_type in CHANNEL_SIDES else "train_images"),
        [f"s{index:06}" for index in range(row_count)],
    )
    directory.mkdir(parents=True)
    list(
        map_with_prefetch(
            lambda index: _write_sample(file_type, directory / ids[index], index), range(min(DISTINCT_COUNT, row_count))
        )
    )
    for index in range(DISTINCT_COUNT, row_count):
        for suffix in [f"_{name}.png" for name in RGBY] if file_type in CHANNEL_SIDES else [f".{file_type}"]:
            os.link(directory / f"{ids[index % DISTINCT_COUNT]}{suffix}", directory / f"{ids[index]}{suffix}")
    if file_type in CHANNEL_SIDES:
        present = np.random.default_rng(0).random((row_count, 28)) < np.geomspace(0.4, 0.0004, 28)
        table = {"Id": ids, "Target": [" ".join(map(str, np.flatnonzero(row))) or "0" for row in present]}
    else:
        table = {"id_code": ids, "diagnosis": [str(index % DISTINCT_COUNT % 5) for index in range(row_count)]}
    pd.DataFrame(table).to_csv(root / "train.csv", index=False)
    return root
