"""Image kinds are inferred from pixel content, whatever the file format."""

import json
from itertools import product

import cv2
import numpy as np
import pandas as pd
import pytest
import tifffile
from fastai.data.block import DataBlock
from helpers import TINY, write_image

import proteinkappa as pk
from proteinkappa.datasets.synthetic import draw_cells, draw_eye
from proteinkappa.images.kinds import infer_image_kind


def draw_texture(rng, channel_count):
    return cv2.resize(rng.integers(40, 256, size=(6, 6, channel_count), dtype=np.uint8), (96, 96))


def draw_fundus(rng):
    return draw_eye(2, 96, rng)


def draw_composite(rng):
    return draw_cells(["vesicles"], 96, rng)[:3].transpose(1, 2, 0)


def draw_nuclei(rng):
    image = np.zeros((96, 96), np.uint8)
    for centre in rng.integers(96, size=(25, 2)).tolist():
        cv2.circle(image, centre, 4, int(rng.integers(90, 256)), -1)
    return cv2.GaussianBlur(image, (0, 0), 1)


def draw_joint(rng):
    image = np.zeros((96, 96), np.uint8)
    for height in (10, 85):
        cv2.ellipse(image, (int(rng.integers(43, 53)), height), (32, 36), 0, 0, 360, 170, -1)
    return cv2.GaussianBlur(image, (0, 0), 3) + draw_texture(rng, 1) // 4


def draw_letter(rng):
    return cv2.putText(np.zeros((96, 96), np.uint8), rng.choice(list("bdpq")), (25, 65), 0, 2, 255, 3)


def draw_page(rng):
    image = np.zeros((192, 192), np.uint8)
    for row, column in np.ndindex(4, 4):
        cv2.putText(image, rng.choice(list("69")), (12 + 48 * column, 36 + 48 * row), 0, 1, 255, 2)
    return image


def draw_scanned_letter(rng):
    vignette = 1 - 0.3 * (np.mgrid[-1:1:96j, -1:1:96j] ** 2).sum(0)
    paper = 200 - 0.6 * cv2.GaussianBlur(cv2.dilate(draw_letter(rng), np.ones((3, 3))), (0, 0), 1)
    return (paper * vignette + rng.normal(0, 3, paper.shape)).astype(np.uint8)


CASES = {
    "fundus": (draw_fundus, "fundus"),
    "underexposed fundus": (lambda rng: draw_fundus(rng) // 4, "fundus"),
    "truncated fundus": (lambda rng: draw_fundus(rng)[10:-10], "fundus"),
    "16-bit fundus": (lambda rng: draw_fundus(rng) * np.uint16(16), "fundus"),
    "colour composite": (draw_composite, "microscopy"),
    "one stain": (draw_nuclei, "microscopy"),
    "radiograph": (draw_joint, "radiograph"),
    "inverted radiograph": (lambda rng: 255 - draw_joint(rng), "radiograph"),
    "RGB radiograph": (lambda rng: np.dstack([draw_joint(rng)] * 3), "radiograph"),
    "colour texture": (lambda rng: draw_texture(rng, 3), "other"),
    "greyscale texture": (lambda rng: draw_texture(rng, 1), "other"),
    "letter": (draw_letter, "other"),
    "white text": (draw_page, "other"),
    "scanned letter": (draw_scanned_letter, "other"),
    "blank": (lambda rng: np.zeros((96, 96), np.uint8), "other"),
}


@pytest.mark.parametrize("case", CASES)
def test_image_kind_is_inferred_from_content(tmp_path, case):
    draw, expected = CASES[case]
    rng = np.random.default_rng(0)
    sources = [str(write_image(tmp_path / f"{index}.png", draw(rng))) for index in range(10)]
    assert infer_image_kind(sources) == expected


def test_channel_files_and_stacks_are_microscopy(tmp_path):
    tifffile.imwrite(tmp_path / "stack.tif", np.ones((5, 32, 32), np.uint16), photometric="minisblack")
    assert infer_image_kind([str(tmp_path / "stack.tif")]) == "microscopy"
    assert infer_image_kind([("a_gfp.png", "a_rfp.png")], ["gfp", "rfp"]) == "microscopy"


def test_unreadable_files_are_skipped(tmp_path):
    (tmp_path / "corrupt.png").write_bytes(b"not an image")
    sources = [str(tmp_path / "corrupt.png"), str(tmp_path / "missing.png")]
    assert infer_image_kind(sources) == "other"
    fundus = write_image(tmp_path / "fundus.png", draw_fundus(np.random.default_rng(0)))
    assert infer_image_kind([*sources, str(fundus)]) == "fundus"


@pytest.mark.parametrize(
    ("channels", "expected"),
    [(["AP", "sunrise"], "radiograph"), (["RCC", "RMLO"], "radiograph"), (["pagfp", "dapi"], "microscopy")],
)
def test_channels_that_name_projections_are_radiographs(tmp_path, channels, expected, caplog):
    rng = np.random.default_rng(0)
    for index, channel in np.ndindex(20, 2):
        write_image(tmp_path / "train" / f"knee{index}_{channels[channel]}.png", draw_joint(rng))
    pd.DataFrame({"id": [f"knee{index}" for index in range(20)], "grade": np.arange(20) % 3}).to_csv(
        tmp_path / "train.csv", index=False
    )
    dls = pk.ordinal_dls(tmp_path, size=32, bs=4, duplicates=False)
    assert (dls.image_kind, dls.one_batch()[0].shape[1]) == (expected, 2)
    assert f"Image kind: {expected}" in caplog.text
    audit = pk.audit(tmp_path)
    assert json.loads(audit.to_json())["image_kind"] == expected
    assert f"Image kind: {expected}" in str(audit)


@pytest.mark.parametrize(
    ("draw", "suffixes", "expected"),
    [(draw_composite, [""], "multilabel"), (draw_fundus, [""], "ordinal"), (draw_joint, ["_ap", "_lat"], "ordinal")],
)
def test_the_task_of_integer_labels_follows_the_image_kind(tmp_path, draw, suffixes, expected):
    rng, ids = np.random.default_rng(0), [f"image{index}" for index in range(12)]
    for id, suffix in product(ids, suffixes):
        write_image(tmp_path / "train" / f"{id}{suffix}.png", draw(rng))
    pd.DataFrame({"id": ids, "label": np.arange(12) % 4}).to_csv(tmp_path / "train.csv", index=False)
    assert pk.load_samples(tmp_path).labels.task == expected
    assert pk.load_samples(tmp_path, image_kind="other").labels.task == expected


def test_a_given_image_kind_decides_the_task_in_every_entry_point(tmp_path, caplog):
    data, rng, ids = tmp_path / "data", np.random.default_rng(0), [f"image{index}" for index in range(40)]
    for id in ids:
        write_image(data / "train" / f"{id}.png", rng.integers(100, 200, (32, 32), np.uint8))
    pd.DataFrame({"id": ids, "diagnosis": np.arange(40) % 4}).to_csv(data / "train.csv", index=False)
    inferred, given = pk.audit(data), pk.audit(data, image_kind="microscopy")
    assert [(each.image_kind, each.task) for each in (inferred, given)] == [
        ("other", "ordinal"),
        ("microscopy", "multilabel"),
    ]
    for index, source in enumerate([data, pk.load_samples(data, image_kind="microscopy")]):
        options = {} if index else {"image_kind": "microscopy"}
        summary = pk.train(source, tmp_path / f"run{index}", epochs=1, **options, **TINY).summary
        assert (summary["settings"]["image_kind"], summary["task"]) == ("microscopy", "multilabel")
    assert "It was inferred" not in caplog.text


def test_loaded_samples_accept_another_image_kind(eyes):
    samples = pk.load_samples(eyes)
    assert pk.ordinal_dls(samples, size=32, bs=4, image_kind="other").image_kind == "other"
    assert samples.image_kind == "fundus"


def test_photo_block_states_the_inferred_kind_once(tmp_path, caplog):
    rng = np.random.default_rng(0)
    paths = [write_image(tmp_path / f"{index}.png", draw_joint(rng)) for index in range(10)]
    DataBlock((pk.PhotoBlock(32), pk.GradeBlock), get_y=lambda path: int(path.stem) % 3).dataloaders(paths, bs=4)
    assert caplog.text.count("Image kind: radiograph") == 1


def test_single_files_with_named_channels_are_microscopy(eyes):
    assert pk.load_samples(eyes, channels=["actin", "tubulin", "dna"], task="ordinal").image_kind == "microscopy"


@pytest.mark.parametrize(("draw", "is_reported"), [(draw_fundus, False), (draw_joint, True)])
def test_extra_images_of_another_kind_are_reported(eyes, tmp_path, caplog, draw, is_reported):
    rng = np.random.default_rng(0)
    for index in range(12):
        write_image(tmp_path / str(index % 3) / f"{index}.png", draw(rng))
    pk.ordinal_dls(eyes, size=32, bs=4, extra=tmp_path)
    assert ("`extra` (--extra) appear to be X-ray images" in caplog.text) == is_reported


def test_the_audit_states_whether_the_kind_was_inferred(eyes):
    assert ["--image-kind" in str(pk.audit(eyes, image_kind=kind)) for kind in (None, "fundus")] == [True, False]
