"""Write small data sets for the loading tests, without encoding an image per file."""

import io
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

IDS = [f"s{index:02}" for index in range(12)]
LABEL_SETS = ["a", "b", "a|b", "c"] * 3


@cache
def encode_image(kind):
    """Return a PNG file's bytes. The decoder goes by content, so they serve for any suffix."""
    shape = {"grey": (32, 32), "colour": (32, 32, 3), "small": (8, 8)}[kind]
    buffer = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)).save(buffer, "PNG")
    return buffer.getvalue()


def write_images(root, names, kind="grey"):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(encode_image(kind))
    return root


def write_columns(path, **columns):
    pd.DataFrame(columns).to_csv(path, index=False)


def write_dataset(root, templates=("{id}.png",), kind="grey", **columns):
    """Write `train/` with a file per id and template, and `train.csv` with `columns` (by default, label sets)."""
    write_images(root / "train", [template.format(id=id) for id in IDS for template in templates], kind)
    write_columns(root / "train.csv", id=IDS, **(columns or {"label": LABEL_SETS}))
    return root


def get_relative_names(files, directory):
    return [Path(file).relative_to(directory).as_posix() for file in ([files] if isinstance(files, str) else files)]
