"""Rectangles, padding, patches, tiles and single cells."""

from dataclasses import replace

import cv2
import numpy as np
import pandas as pd
import pytest
import tifffile
import torch
from fastai.vision import all as fastai
from helpers import TINY, TINY_FLAGS, write_image
from torch import nn

import proteinkappa as pk
from proteinkappa.datasets.synthetic import draw_cells
from proteinkappa.inference.activation import compute_activation_map
from proteinkappa.loaders.augment import augment
from proteinkappa.models import tiles
from proteinkappa.models.network import ModelSpec, Network
from proteinkappa.runs.planning import plan_run, resolve_recipe

MODEL = {"arch": "test_resnet", "pretrained": False}


def write_textures(directory, shapes, **columns):
    """One bright, smooth colour image of each shape. By default the classes alternate."""
    rng, ids = np.random.default_rng(0), [f"img{row:03}" for row in range(len(shapes))]
    for id, shape in zip(ids, shapes, strict=True):
        write_image(directory / f"train/{id}.png", cv2.resize(rng.integers(60, 255, (6, 6, 3), np.uint8), shape[::-1]))
    pd.DataFrame({"id": ids, **(columns or {"grade": np.arange(len(ids)) % 3})}).to_csv(
        directory / "train.csv", index=False
    )
    return directory


@pytest.mark.parametrize(
    ("shape", "options", "expected"),
    [
        ((192, 384), {}, (96, 192)),
        ((384, 192), {}, (192, 96)),
        ((200, 204), {}, 128),
        ((192, 384), {"size": 64}, 64),
        ((192, 384), {"size": (32, 48)}, (32, 48)),
        ((192, 384), {"recipe": "reference", "arch": "test_resnet"}, 224),
    ],
)
def test_a_recipe_spends_its_pixels_in_the_usual_proportions(tmp_path, shape, options, expected):
    data = write_textures(tmp_path / "data", [shape] * 9)
    assert plan_run(data, tmp_path / "run", options)[1].dataset.store.spec.size == expected


@pytest.mark.parametrize(
    ("options", "is_padded"),
    [
        ({"size": 48}, True),
        ({"item_tfms": fastai.Resize(48, method="pad")}, True),
        ({"item_tfms": fastai.Resize(48, method="squish")}, False),
        ({"size": 48, "pad": False}, False),
    ],
)
def test_the_proportions_reach_the_model(tmp_path, options, is_padded):
    data = write_textures(tmp_path, [(32, 96), (48, 48)] * 6)
    elongated, square = pk.ordinal_dls(data, valid_ids=["img000", "img001"], **options).valid.one_batch()[0]
    assert [int((image.std(2) > 1e-4).any(0).sum()) for image in (elongated, square)] == [16 if is_padded else 48, 48]


def test_a_rotation_does_not_shear_a_rectangle():
    disc = torch.from_numpy(np.hypot(*np.mgrid[-23.5:24, -47.5:48]) < 15).float().expand(16, 1, 48, 96)
    turned = augment(disc, pk.Augmentation(rotate=180, flip=True, transpose=True, border="zeros"))
    assert (turned - disc).abs().sum((1, 2, 3)).max() < 0.06 * disc[0].sum()


@pytest.mark.parametrize(("arch", "pool"), [("test_resnet", "body"), ("test_vit", "gem")])
def test_a_rectangular_run_predicts_as_it_validated(tmp_path, cli, arch, pool):
    data, run = write_textures(tmp_path / "data", [(40, 80)] * 20), pk.Run(tmp_path / "run")
    flags = ["--size", "32,64", "--tta", "dihedral", "--epochs", 2, "--arch", arch, "--pool", pool]
    assert cli("train", data, "--out", run.path, *TINY_FLAGS, *flags)[0] == 0
    oof, predictor = pd.read_csv(run.path / "oof.csv"), run.predictor
    files = [data / f"train/{id}.png" for id in oof.id]
    assert (predictor.members[0].spec.shape, run.summary["settings"]["size"]) == ((32, 64), [32, 64])
    np.testing.assert_allclose(predictor.predict(files, tta="flips").scores, oof.score, atol=1e-5)
    assert compute_activation_map(predictor, files[0])[1].shape == (32, 64)


@pytest.fixture(scope="module")
def fields(tmp_path_factory):
    return pk.make_rgby(tmp_path_factory.mktemp("fields"), 24, 2, size=96)


@pytest.mark.parametrize("options", [{}, {"cache": "none"}, {"cache": "memory"}, {"item_tfms": lambda image: image}])
def test_a_patch_has_the_pixels_that_validation_sees(fields, options):
    dls = pk.rgby_dls(fields, size=(64, 96), patch_size=24, bs=4, augment=False, **options)
    wholes = torch.cat([images for images, _ in dls.train.new(shuffle=False, drop_last=False)]).numpy()
    assert (wholes.shape[1:], dls.valid.one_batch()[0].shape[1:]) == ((4, 64, 96),) * 2
    for patches, _ in [dls.one_batch(), dls.one_batch()]:
        assert patches.shape == (4, 4, 24, 24)
        for patch in patches.numpy():
            errors = [cv2.matchTemplate(whole[1], patch[1], cv2.TM_SQDIFF).min() for whole in wholes]
            assert min(errors) < 0.01 < np.median(errors)


def test_patches_of_a_rectangle_resume_to_the_same_weights(fields, tmp_path):
    options = {**MODEL, "size": (64, 96), "patch_size": 32, "epochs": 2, "bs": 8}
    assert not pk.train(fields, tmp_path / "resumed", max_hours=1e-6, **options).summary["complete"]
    runs = [pk.train(fields, tmp_path / name, resume=True, **options) for name in ("resumed", "whole")]
    np.testing.assert_array_equal(*(run.validation.outputs for run in runs))
    assert ["score" in epoch for epoch in runs[1].summary["history"][0]] == [False, True]
    with pytest.raises(pk.InputError, match="`patch_size` must be from 8 to"):
        pk.rgby_dls(fields, size=32, patch_size=48)


def test_a_backbone_of_one_size_sees_whole_fields_in_windows(fields):
    dls = pk.rgby_dls(fields, size=64, patch_size=32, bs=4)
    model = pk.rgby_learner(dls, "gmlp_ti16_224", pretrained=False, hidden=0).model.eval()
    images = torch.randn(1, 4, 32, 32)
    torch.testing.assert_close(model(images.repeat(1, 1, 2, 2)), model(images), atol=1e-5, rtol=0)


def draw_single_cell(_, size, rng):
    planes = np.zeros((4, size, size), np.uint8)
    for plane in planes:
        cv2.circle(plane, (size // 2, size // 2), int(size * rng.uniform(0.25, 0.35)), 200, -1)
    return planes


@pytest.mark.parametrize(
    ("draw", "size", "options", "expected"),
    [
        (draw_cells, 512, {}, 160),
        (draw_cells, 512, {"patch_size": 0}, 0),
        (draw_cells, 512, {"size": 64}, None),
        (draw_cells, 128, {}, None),
        (draw_single_cell, 512, {}, None),
    ],
)
def test_only_large_fields_train_on_patches_by_default(tmp_path, draw, size, options, expected):
    rng = np.random.default_rng(0)
    for row in range(4):
        for name, plane in zip(("red", "green", "blue", "yellow"), draw(["nucleus"], size, rng), strict=True):
            write_image(tmp_path / f"train/f{row}_{name}.png", plane)
    pd.DataFrame({"id": [f"f{row}" for row in range(4)], "label": list("abab")}).to_csv(
        tmp_path / "train.csv", index=False
    )
    assert resolve_recipe(pk.load_samples(tmp_path), options).patch_size == expected


@pytest.mark.parametrize("cause", ["size", "memory"])
def test_tiles_give_the_result_of_the_whole_image(monkeypatch, cause):
    model, images = Network(ModelSpec("test_convnext", 3, 64, 4, "sigmoid")).eval(), torch.randn(2, 3, 70, 1700)
    for name, parameter in model.named_parameters():  # Its blocks start as identities
        parameter.data.fill_(0.5) if "gamma" in name else None
    widths = []

    def limit_memory(_, inputs):
        if not inputs[0].requires_grad:
            widths.append(inputs[0].shape[3])
            if cause == "memory" and inputs[0][:, 0].numel() > 70 * 1200:
                raise torch.OutOfMemoryError

    with torch.no_grad():
        expected = model.forward_features(images)
        model.body.stem.register_forward_pre_hook(limit_memory)
        monkeypatch.setattr(tiles, "MAX_PIXEL_COUNT", 70 * 1200 if cause == "size" else 2**30)
        actual = torch.cat([model.forward_features(each) for each in images.split(1 if cause == "size" else 2)])
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert widths[-1] <= 1200


class MeanGreen(nn.Module):
    """Class `a` is a bright green channel, and `b` a dark one."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor([4.0, -4.0]))

    def forward(self, images):
        return images[:, 1].mean((1, 2))[:, None] * self.scale


@pytest.fixture(scope="module")
def cell_predictor(tmp_path_factory):
    data = write_textures(tmp_path_factory.mktemp("textures"), [(32, 64)] * 12, label=["a", "b", "a b"] * 4)
    dls = pk.rgby_dls(data, size=32, normalise=([0.5] * 3, [0.5] * 3))
    return replace(pk.fit_predictor(pk.rgby_learner(dls, MeanGreen())), rule=pk.Thresholds([0.25, 0.25]))


@pytest.fixture
def segmented(tmp_path):
    """Two fields of 64 x 128. In the first, cell 300 is bright green and cell 7 is not; the second has no cells."""
    pixels, mask = np.full((64, 128, 3), 90, np.uint8), np.zeros((64, 128), np.uint16)
    pixels[..., 1], mask[8:56, 4:60], mask[8:56, 68:124] = 0, 300, 7
    pixels[:, :64, 1] = 255
    for id in ("A1", "A1_2"):
        write_image(tmp_path / f"images/{id}.png", pixels)
    write_image(tmp_path / "masks/A1_cp_masks.png", mask)
    write_image(tmp_path / "masks/A1_cp_output.png", pixels)
    tifffile.imwrite(tmp_path / "masks/A1_2_masks.tif", np.zeros(mask.shape, np.int32))
    return tmp_path


def test_each_cell_gets_its_own_label(cell_predictor, segmented):
    frame = cell_predictor.predict_cells(segmented / "images", segmented / "masks").to_frame()
    assert list(frame) == ["id", "cell", "predicted", "a", "b"]
    assert frame[["id", "cell", "predicted"]].values.tolist() == [["A1", 7, "b"], ["A1", 300, "a"]]
    assert frame.a[1] > 5 * frame.a[0]
    assert frame.b[0] > 5 * frame.b[1]


def test_a_missing_or_mismatched_mask_is_named(cell_predictor, segmented):
    write_image(segmented / "masks/A1_cp_masks.png", np.ones((32, 32), np.uint8))
    with pytest.raises(pk.InputError, match=r"A1_cp_masks\.png is 32 x 32, but its image is 128 x 64"):
        cell_predictor.predict_cells(segmented / "images", segmented / "masks")
    (segmented / "masks/A1_2_masks.tif").unlink()
    with pytest.raises(pk.InputError, match="A1_2: none"):
        cell_predictor.predict_cells(segmented / "images", segmented / "masks")


def test_the_command_writes_a_row_for_each_cell(cells, cells_run, tmp_path, cli):
    ids = pd.read_csv(cells / "sample_submission.csv").Id
    for id in ids:
        write_image(tmp_path / f"masks/{id}.png", np.kron(np.uint8([[0, 1], [2, 5]]), np.ones((16, 16), np.uint8)))
    assert cli("predict", cells_run.path, cells, "--masks", tmp_path / "masks", "--out", tmp_path / "cells.csv")[0] == 0
    written, expected = (
        pd.read_csv(tmp_path / "cells.csv"),
        cells_run.predictor.predict_cells(cells, tmp_path / "masks"),
    )
    assert written[["Id", "cell"]].values.tolist() == [[id, cell] for id in ids for cell in (1, 2, 5)]
    np.testing.assert_allclose(written.iloc[:, 3:], expected.scores, atol=1e-6)


@pytest.fixture(scope="module")
def sided(tmp_path_factory):
    """Textures with a spot on the left or on the right, and a table of its side."""
    rng = np.random.default_rng(0)
    sides = rng.integers(2, size=100)
    data = write_textures(tmp_path_factory.mktemp("sided"), [(32, 32)] * 100, left=1 - sides, right=sides)
    for path, side in zip(sorted((data / "train").iterdir()), sides, strict=True):
        centre = (np.array([8 + 16 * side, 16]) + rng.integers(-3, 4, 2)).tolist()
        cv2.imwrite(str(path), cv2.circle(cv2.imread(str(path)) // 2, centre, 4, (255, 255, 255), -1))
    return data


@pytest.mark.parametrize(
    ("depends_on_side", "options", "expected"),
    [
        (True, {"image_kind": "radiograph"}, "none"),
        (True, {"image_kind": "microscopy"}, "none"),
        (True, {}, "none"),
        (True, {"augment": {"mirror": True}}, "mirror"),
        (False, {"image_kind": "microscopy"}, "flips"),
        (False, {}, "mirror"),
        (False, {"image_kind": "other"}, "none"),
    ],
)
def test_images_are_mirrored_only_if_that_preserves_the_labels(sided, depends_on_side, options, expected):
    table = pd.read_csv(sided / "train.csv")
    table = table if depends_on_side else table.assign(left=table.index % 2, right=1 - table.index % 2)
    dls = pk.rgby_dls(sided, table=table, size=32, duplicates=False, **options)
    settings = next(each.settings for each in dls.after_batch.fs if hasattr(each, "settings"))
    assert (settings.flip or settings.mirror) == (expected != "none")
    assert pk.fit_predictor(pk.rgby_learner(dls, MeanGreen())).members[0].tta == expected


def test_region_pooling_is_the_mean_odds_of_the_regions_and_exports(cells, tmp_path):
    run = pk.train(cells, tmp_path / "run", epochs=1, pool="regions", patch_size=64, **TINY | {"size": 128})
    model, images = run.predictor.members[0].model, torch.randn(1, 4, 128, 128)
    with torch.no_grad():
        features = model.forward_features(images)
        regions = [features[..., top : top + 2, left : left + 2] for top in range(3) for left in range(3)]
        odds = torch.stack([model.head(model.body.forward_head(each)).exp() for each in [*regions, features]])
        torch.testing.assert_close(model(images), odds.mean(0).log(), atol=1e-4, rtol=1e-4)
    exported = pk.load_predictor(pk.export_onnx(run.predictor, tmp_path / "model.onnx"))
    np.testing.assert_allclose(exported.predict(cells).scores, run.predictor.predict(cells).scores, atol=1e-3)


def test_inputs_under_32_px_train_in_full_precision_on_a_cpu(eyes, tmp_path):
    options = {**TINY, "size": 16, "epochs": 1, "devices": ["cpu"]}
    half, full = (pk.train(eyes, tmp_path / each, precision=each, **options) for each in ("bf16", "fp32"))
    np.testing.assert_array_equal(half.validation.outputs, full.validation.outputs)
