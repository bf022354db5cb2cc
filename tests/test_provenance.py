"""What a model has seen follows it, so that no score counts it."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, TINY
from PIL import Image, ImageOps
from torch import nn

import proteinkappa as pk
from proteinkappa.images.perceptual_hashes import compute_perceptual_hash, match_hashes
from proteinkappa.runs.planning import plan_run

GROUP_NOTE, UNKNOWN_NOTE = "have the group name of a training row", "fitted on are unknown"


def get_validation_ids(run):
    return pd.read_csv(run.path / "oof.csv").iloc[:, 0].tolist()


def create_learner(dls, **options):
    return pk.ordinal_learner(dls, "test_resnet", pretrained=False, **options)


def save_again(source, target, transform=lambda image: image):
    """Copy a data set, with other bytes in every training file."""
    for path in (shutil.copytree(source, target) / "train_images").iterdir():
        transform(Image.open(path)).save(path, compress_level=0)
    return target


@pytest.mark.parametrize(
    "transform",
    [lambda image: image, ImageOps.mirror, lambda image: image.resize((3 * image.width, 3 * image.height))],
    ids=["encoded", "mirrored", "enlarged"],
)
def test_evaluate_leaves_out_training_images_that_were_saved_again(eyes, eyes_run, tmp_path, transform):
    evaluation = pk.evaluate_predictor(eyes_run.path, save_again(eyes, tmp_path / "copy", transform))
    assert evaluation.ids == get_validation_ids(eyes_run)
    assert f"fitted on {len(evaluation.ids)} of the scored rows" in repr(evaluation)


def test_new_images_of_the_same_kind_are_all_scored(eyes_run, tmp_path):
    evaluation = pk.evaluate_predictor(eyes_run, pk.make_graded(tmp_path, 300, 1, size=48, seed=9))
    assert (len(evaluation.ids), evaluation.excluded_ids) == (300, [])
    assert "optimistic" not in repr(evaluation)


def test_images_that_share_a_dominant_feature_or_are_blank_do_not_match():
    rng = np.random.default_rng(0)
    images = 9 * rng.random((1, 32, 32)) + rng.random((200, 1, 32, 32))
    hashes = np.stack([compute_perceptual_hash(image, photo=False) for image in [*images, np.ones((1, 32, 32))]])
    assert match_hashes(hashes, hashes[100:]).tolist() == [False] * 100 + [True] * 100 + [False]


def test_the_hash_is_the_same_in_every_release():
    image = (np.arange(32 * 32).reshape(1, 32, 32) ** 2 % 251).astype(np.uint8)
    expected = np.frombuffer(bytes.fromhex("64807295a510520b"), np.uint8)
    assert np.bitwise_count(compute_perceptual_hash(image, photo=False)[0] ^ expected).sum() <= 1


def test_weights_keep_their_split_on_images_that_were_saved_again(eyes, eyes_run, tmp_path):
    copy = save_again(eyes, tmp_path / "copy")
    _, splits = plan_run(copy, tmp_path / "run", {**TINY, "size": 48, "weights": eyes_run.path, "seed": 5})
    assert [splits.dataset.ids[row] for row in splits.get_row_indices(0)[1]] == get_validation_ids(eyes_run)
    with pytest.raises(pk.InputError, match="was trained on"):
        create_learner(pk.ordinal_dls(copy, size=32, seed=7), weights=eyes_run.path)


def write_eyes(directory, side, patients, uses_column):
    """One eye of each patient, who is named by a column or by the id."""
    table = pd.read_csv(pk.make_graded(directory, len(patients), 1, size=32, seed=len(side)) / "train.csv")
    ids = table.id_code if uses_column else [f"7{patient:04}_{side}" for patient in patients]
    for old, new in zip(table.id_code, ids, strict=True):
        (directory / f"train_images/{old}.png").rename(directory / f"train_images/{new}.png")
    columns = {"patient_id": [f"MRN7{patient:04}" for patient in patients]} if uses_column else {}
    table.assign(id_code=ids, **columns).to_csv(directory / "train.csv", index=False)
    return directory


@pytest.mark.parametrize("uses_column", [True, False])
def test_the_other_eyes_of_training_patients_are_noted_or_avoided(tmp_path, uses_column):
    left = write_eyes(tmp_path / "left", "left", range(40), uses_column)
    run = pk.train(left, tmp_path / "run", epochs=1, **TINY)
    right = write_eyes(tmp_path / "right", "right", range(60), uses_column)
    trained_count = 40 - run.summary["rows"]
    assert f"{trained_count} scored rows {GROUP_NOTE}" in repr(pk.evaluate_predictor(run.path / "predictor", right))
    manifest = (run.path / "predictor/predictor.json").read_text()
    assert not any(text in manifest for text in ("MRN70012", '"70012', "70012_"))

    options = {**TINY, "weights": run.path}
    _, splits = plan_run(right, tmp_path / "next", options)
    assert (splits.get_row_indices(0)[1] < 40).sum() <= run.summary["rows"]
    assert GROUP_NOTE not in str(splits.notes)
    assert GROUP_NOTE in str(plan_run(right, tmp_path / "next", options | {"folds": 3})[1].notes)


def edit_rule(predictor):
    predictor.rule.values[0] -= 0.1
    return predictor


def assign_rule(predictor):
    predictor.rule = pk.CutPoints([0.4, 1.4, 2.4, 3.4])
    return predictor


@pytest.mark.parametrize(
    "change", [edit_rule, assign_rule, lambda predictor: replace(predictor, rule=pk.CutPoints([0, 1, 2, 3]))]
)
def test_a_replaced_rule_has_no_score_and_unknown_rows(eyes, eyes_run, tmp_path, change):
    fitted = replace(eyes_run.predictor, validation=eyes_run.validation)
    assert (fitted.score, UNKNOWN_NOTE in repr(pk.evaluate_predictor(fitted, eyes))) == (eyes_run.score, False)
    changed = change(fitted)
    for predictor in (changed, pk.load_predictor(changed.save(tmp_path))):
        assert predictor.score is None
        assert UNKNOWN_NOTE in repr(pk.evaluate_predictor(predictor, eyes))
    validation = pk.evaluate_predictor(changed)
    assert UNKNOWN_NOTE in repr(validation)
    assert validation.decisions.tolist() == changed.rule.predict(validation.outputs).tolist()


@pytest.fixture
def trained(eyes, tmp_path):
    """A learner that has trained on the rows from 20."""
    ids = [f"tr{row:05}" for row in range(20)]
    learn = create_learner(pk.ordinal_dls(eyes, size=32, valid_ids=ids), path=tmp_path)
    learn.save("untrained")
    learn.fit(1)
    return learn


@pytest.fixture
def other_split(eyes):
    return pk.ordinal_dls(eyes, size=48, valid_ids=[f"tr{row:05}" for row in range(10, 50)])


def test_rows_that_trained_before_the_loaders_were_replaced_are_not_scored(eyes, trained, other_split):
    trained.dls = other_split
    predictor = pk.fit_predictor(trained)
    assert predictor.validation.ids == [f"tr{row:05}" for row in range(10, 20)]
    assert "trained on 30 of the 40 validation images" in repr(predictor.validation)
    assert len(pk.evaluate_predictor(predictor, eyes).ids) == 20
    trained.fit(1)
    assert len(pk.evaluate_predictor(pk.fit_predictor(trained), eyes).ids) == 10


def test_provenance_follows_the_weights(eyes, trained, other_split, tmp_path):
    def count_scored_rows(learn):
        return len(pk.fit_predictor(learn).validation.ids)

    saved, fresh = trained.save("trained"), create_learner(other_split, path=tmp_path)
    assert count_scored_rows(pk.ordinal_learner(other_split, nn.Sequential(trained.model))) == 10
    assert [count_scored_rows(fresh.load(name, with_opt=False)) for name in ("trained", "untrained")] == [10, 40]
    with pytest.raises(pk.InputError, match="trained on 30 of"):
        create_learner(other_split, weights=saved)
    with pytest.raises(pk.InputError, match="The model from `learner_factory` was trained on"):
        pk.train(eyes, tmp_path / "run", learner_factory=lambda dls: pk.ordinal_learner(dls, trained.model), size=32)


def test_a_format_2_predictor_still_recognises_its_training_files(tmp_path):
    predictor = pk.load_predictor(ROOT / "tests/fixtures/format-2/eyes")
    for each in (predictor, pk.load_predictor(predictor.save(tmp_path))):
        assert [len(member.provenance.digests) for member in each.members] == [60, 60]
        assert len(each.rule_provenance.digests) == 120
