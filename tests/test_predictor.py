"""A saved predictor opens anywhere, gives the same scores, and detects damage."""

import json
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, python, snapshot
from PIL import Image

import proteinkappa as pk

FIXTURES = ROOT / "tests/fixtures"


@pytest.mark.parametrize(
    "name", ["format-1/cells", "format-1/eyes", "format-2/cells", "format-2/eyes", "format-3/cells"]
)
def test_every_format_gives_its_saved_predictions(name):
    """The fixtures are tiny models of synthetic data. They are never regenerated: users hold files like them."""
    predictions = pk.load_predictor(FIXTURES / name).predict(FIXTURES / name / "images", device="cpu")
    expected = pd.read_csv(FIXTURES / name / "expected.csv", dtype={"predicted": str} if "cells" in name else None)
    frame = predictions.to_frame(details="format-1" not in name)
    pd.testing.assert_frame_equal(frame, expected, atol=1e-4 if "format-1" in name else 2e-3, check_dtype=False)


def test_a_format_2_run_is_read_whole():
    run = pk.Run(FIXTURES / "format-2/eyes")
    assert run.validation.score.value == pytest.approx(run.score.value)
    assert run.validation.decisions.tolist() == pd.read_csv(run.path / "oof.csv").predicted.tolist()


def test_format_1_names_what_it_lacks():
    predictor, images = pk.load_predictor(FIXTURES / "format-1/eyes"), FIXTURES / "format-1/eyes/images"
    for name in ("probabilities", "is_out_of_distribution"):
        with pytest.raises(pk.InputError, match="format 1"):
            getattr(predictor.predict(images), name)
    assert len(predictor.extract_embeddings(images)) == 3


def test_predict_counts_the_flagged_images(tmp_path, cli):
    run, out = FIXTURES / "format-2/eyes", tmp_path / "submission.csv"
    assert "Flagged 0 of 3" in cli("predict", run, run / "images", "--out", out)[1]
    predictor = pk.load_predictor(run)  # Its outlier scores are 0.587, 0.613 and 0.611
    detectors = [replace(each.detector, threshold=0.6 * each.detector.threshold) for each in predictor.members]
    predictor.members = [replace(each, detector=new) for each, new in zip(predictor.members, detectors, strict=True)]
    output = cli("predict", predictor.save(tmp_path / "strict"), run / "images", "--out", out)[1]
    assert "Flagged 2 of 3 images as out of distribution: te00001, te00002" in output


def test_blurred_images_are_flagged_whatever_the_embedding(eyes, eyes_run, tmp_path):
    predictor = pk.load_predictor(eyes_run.path)
    (member,) = predictor.members
    predictor.members = [replace(member, detector=replace(member.detector, threshold=np.float32([1e6])))]
    exported = pk.load_predictor(pk.export_onnx(predictor, tmp_path / "model.onnx"))
    sharp = [cv2.imread(str(path))[..., ::-1].copy() for path in sorted((eyes / "test_images").iterdir())]
    images = [*sharp, *(cv2.GaussianBlur(image, (0, 0), 3) for image in sharp)]
    for each in (predictor, exported):
        assert each.predict(images).is_out_of_distribution.tolist() == [False] * 7 + [True] * 7


def test_embeddings_keep_their_rows():
    images = FIXTURES / "format-2/eyes/images"
    predictor, paths = pk.load_predictor(images.parent), sorted(images.iterdir())
    embeddings = predictor.extract_embeddings([paths[0], images / "absent.png", *paths[1:]], skip_unreadable=True, bs=3)
    assert np.isnan(embeddings).all(1).tolist() == [False, True, False, False]
    np.testing.assert_allclose(embeddings[-1:], predictor.extract_embeddings(paths[-1]), atol=1e-4)


def test_a_saved_predictor_names_no_training_image(eyes, eyes_run):
    saved = b"".join(snapshot(eyes_run.path / "predictor").values())
    assert not any(text.encode() in saved for text in (str(eyes), "train_images", "tr00001"))
    assert {array.dtype.kind for array in vars(eyes_run.predictor.members[0].provenance).values()} == {"u"}


def test_a_moved_predictor_needs_no_network_or_training_data(own_eyes, eyes_run, tmp_path):
    shutil.copytree(eyes_run.path / "predictor", tmp_path / "moved")
    shutil.rmtree(own_eyes / "train_images")
    code = """
import sys
def refuse(event, _):
    assert event not in ("socket.connect", "socket.getaddrinfo"), event
sys.addaudithook(refuse)
import proteinkappa as pk
pk.load_predictor("moved").predict("eyes").write_scores("scores.csv")
"""
    python(code, cwd=tmp_path, env={"HOME": str(tmp_path), "OMP_NUM_THREADS": "1"})
    expected = pd.read_csv(eyes_run.path / "test-scores.csv")
    assert expected.score.diff().abs().min() > 1e-5
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "scores.csv"), expected, atol=2e-6, rtol=0)


@pytest.mark.parametrize("tta", ["none", "dihedral", "random"])
def test_all_input_forms_give_the_same_scores(cells, cells_run, tta):
    predictor, stem = cells_run.predictor, cells / "test/te00006"
    files = [f"{stem}_{name}.png" for name in predictor.channels]
    expected, array = predictor.predict(cells, tta=tta).scores[:1], pk.read_image(files)
    for image in (stem, files[0], files, files[::-1], [files], array, array.transpose(1, 2, 0), array[None]):
        np.testing.assert_allclose(predictor.predict(image, tta=tta).scores, expected, atol=1e-5)
    with pytest.raises(pk.InputError, match="1 channels, where 4"):
        predictor.predict(array[0])


def test_a_pillow_image_and_the_out_of_fold_scores_agree(eyes, eyes_run):
    oof = pd.read_csv(eyes_run.path / "oof.csv")
    images = [Image.open(eyes / f"train_images/{id}.png") for id in oof.id_code]
    np.testing.assert_allclose(eyes_run.predictor.predict(images).scores, oof.score, atol=1e-5)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("newer", "newer than this release"),
        ("edited", "damaged"),
        ("truncated", "damaged"),
        ("flipped", "altered"),
        ("deleted", "missing"),
        ("list", "damaged"),
    ],
)
def test_a_newer_or_damaged_predictor_is_refused(eyes_run, tmp_path, damage, message):
    directory = shutil.copytree(eyes_run.path / "predictor", tmp_path / "saved")
    manifest, weights = directory / "predictor.json", next(directory.glob("*.safetensors"))
    saved = json.loads(manifest.read_text())
    texts = {
        "newer": json.dumps(saved | {"format": saved["format"] + 1}),
        "edited": json.dumps(saved | {"members": []}),
        "truncated": "{",
        "list": "[]",
    }
    if damage in texts:
        manifest.write_text(texts[damage])
    elif damage == "flipped":
        weights.write_bytes(weights.read_bytes()[:-4] + b"oops")
    else:
        weights.unlink()
    with pytest.raises(pk.InputError, match=message):
        pk.load_predictor(directory)


@pytest.mark.parametrize("arch", ["test_resnet", "test_vit"])
def test_further_training_does_not_change_a_predictor_and_activation_maps_render(eyes, arch):
    learn = pk.ordinal_learner(pk.ordinal_dls(eyes, size=64), arch, pretrained=False)
    predictor = pk.fit_predictor(learn)
    before = predictor.predict(eyes).scores
    learn.fit(1)
    np.testing.assert_array_equal(predictor.predict(eyes).scores, before)
    heatmap = (
        pk.plot_activation(pk.fit_predictor(learn), eyes / "test_images/te00000.png").axes[1].images[1].get_array()
    )
    assert (heatmap.shape, heatmap.max()) == ((64, 64), 1)
