"""Folds, duplicates, the audit, and scores that do not leak."""

import json
import shutil

import cv2
import numpy as np
import pandas as pd
import pytest
from helpers import TINY, TINY_FLAGS, write_image

import proteinkappa as pk
from proteinkappa.datasets.neighbours import find_nearest_neighbours


def get_ids(dataset):
    return {row.id for row in dataset.items}


@pytest.mark.parametrize("seed", range(25))
def test_folds_preserve_groups_cover_classes_and_are_deterministic(seed):
    rng = np.random.default_rng(seed)
    n_rows, n_folds = rng.integers(150, 500), rng.integers(2, 6)
    targets, groups = rng.random((n_rows, 6)) < np.geomspace(0.5, 0.01, 6), rng.integers(n_rows // 2, size=n_rows)
    spread = np.array([len(set(groups[column])) for column in targets.T])
    folds, valid = (
        pk.make_folds(targets, n_folds, groups=groups, seed=seed),
        pk.make_holdout(targets, groups=groups, seed=seed),
    )
    for sides, count in [(folds, n_folds), (valid.astype(int), 2)]:
        assert (pd.Series(sides).groupby(groups).nunique() == 1).all()
        assert all(targets[sides == side].any(0)[spread >= count].all() for side in range(count))
    assert np.ptp(np.bincount(folds)) <= 0.1 * n_rows
    assert 0.06 < valid.mean() < 0.2
    np.testing.assert_array_equal(folds, pk.make_folds(targets, n_folds, groups=groups, seed=seed))
    assert (folds != pk.make_folds(targets, n_folds, groups=groups, seed=seed + 1)).any()


def test_the_tree_search_finds_planted_neighbours():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(6000, 256))
    vectors[:200] = vectors[200:400] + 0.4 * rng.normal(size=(200, 256))
    rows, _ = find_nearest_neighbours(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))
    assert (rows[:200, 0] == np.arange(200, 400)).mean() >= 0.99


def test_altered_duplicates_of_channel_images_share_a_fold(tmp_path):
    data = pk.make_rgby(tmp_path / "cells", 60, 2, size=96)
    for number in range(10):
        for name in ("red", "green", "blue", "yellow"):
            plane = cv2.imread(str(data / f"train/tr{number:05}_{name}.png"), 0)
            copy = cv2.convertScaleAbs(cv2.resize(plane, (70, 70), interpolation=cv2.INTER_AREA), alpha=0.8)
            write_image(data / f"train/tr{number + 50:05}_{name}.png", copy)
    pairs = [[f"tr{number:05}", f"tr{number + 50:05}"] for number in range(10)]
    assert [group["train"] for group in pk.audit(data).duplicates] == pairs
    for options in ({"valid_share": 0.4}, {"fold": 1, "folds": 3}):
        valid = get_ids(pk.rgby_dls(data, size=64, **options).valid_ds)
        assert all((first in valid) == (second in valid) for first, second in pairs)


def test_an_is_valid_column_is_fold_zero(eyes):
    table = pd.read_csv(eyes / "train.csv").assign(is_valid=np.arange(96) < 20)
    assert get_ids(pk.ordinal_dls(eyes, table=table, size=32, fold=0).valid_ds) == set(table.id_code[:20])


def test_cached_duplicate_search_is_invalidated(own_eyes, tmp_path):
    def list_duplicates():
        return [group["train"] for group in pk.audit(own_eyes, cache_dir=tmp_path / "cache").duplicates]

    assert list_duplicates() == list_duplicates() == []
    shutil.copy(own_eyes / "train_images/tr00000.png", own_eyes / "train_images/tr00009.png")
    assert list_duplicates() == list_duplicates() == [["tr00000", "tr00009"]]
    results = list((tmp_path / "cache").rglob("*.npz"))
    for path in results:
        path.write_bytes(path.read_bytes()[:100])
    assert (len(results), list_duplicates()) == (2, [["tr00000", "tr00009"]])
    pk.clear_cache(tmp_path / "cache")
    assert not list((tmp_path / "cache").iterdir())


def test_audit_json_is_independent_of_table_format_and_path(own_eyes, cli):
    frame = pd.read_csv(own_eyes / "train.csv")
    other = frame.id_code[frame.diagnosis != frame.diagnosis[0]].iloc[0]
    shutil.copy(own_eyes / "train_images/tr00000.png", own_eyes / f"train_images/{other}.png")
    write_image(own_eyes / "train_images/tr00090.png", np.full((200, 300, 3), 90, np.uint8))
    for path in (own_eyes / "test_images").iterdir():
        cv2.imwrite(str(path), cv2.imread(str(path)) // np.array([1, 1, 3], np.uint8))
    status, first, _ = cli("audit", own_eyes, "--json")
    result = json.loads(first)
    assert status == 0
    assert [(group["train"], group["conflicting"]) for group in result["duplicates"]] == [(["tr00000", other], True)]
    assert {"id": "tr00090", "size": [300, 200]} in result["odd_sized"]
    assert result["shifted_channels"] == ["red"]
    frame[::-1].assign(id_code=frame.id_code + ".png").to_csv(
        own_eyes / "train.csv", sep=";", index=False, header=["ID", "Grade"]
    )
    assert cli("audit", own_eyes.rename(own_eyes.with_name("moved")), "--json")[1] == first


def test_group_and_fold_columns_are_followed(own_eyes, tmp_path, caplog):
    frame = pd.read_csv(own_eyes / "train.csv").assign(patient=np.arange(96) // 4, part=np.arange(96) % 3 + 1)
    frame.to_csv(own_eyes / "train.csv", index=False)
    valid = frame.id_code.isin(get_ids(pk.ordinal_dls(own_eyes, size=32, group="patient").valid_ds))
    assert set(frame.patient[valid]).isdisjoint(frame.patient[~valid])
    assert get_ids(pk.ordinal_dls(own_eyes, size=32, fold="part").valid_ds) == set(frame.id_code[frame.part == 1])
    run = pk.cross_validate(own_eyes, tmp_path / "run", 3, fold_column="part", group="patient", epochs=1, **TINY)
    oof = pd.read_csv(run.path / "oof.csv")
    assert {"id_code", "fold", "group", "diagnosis", "score"} <= set(oof)
    assert (
        oof[["id_code", "fold", "diagnosis"]].values.tolist()
        == frame.assign(fold=frame.part - 1)[["id_code", "fold", "diagnosis"]].values.tolist()
    )
    assert "row of their group in training" in caplog.text


@pytest.mark.parametrize(("slide_count", "expected"), [(3, 1), (4, 2), (8, 2), (16, 3), (48, 5)])
def test_the_default_split_validates_several_groups(eyes, slide_count, expected):
    table = pd.read_csv(eyes / "train.csv").assign(slide=np.arange(96) % slide_count)
    valid = table.id_code.isin(get_ids(pk.ordinal_dls(eyes, table=table, size=32, group="slide").valid_ds))
    assert expected <= table.slide[valid].nunique() <= expected + (slide_count > 8)


def test_one_validation_group_has_no_interval(eyes):
    table = pd.read_csv(eyes / "train.csv").assign(slide=np.arange(96) // 24)
    dls = pk.ordinal_dls(eyes, table=table, size=32, group="slide", valid_ids=table.id_code[:24].tolist())
    score = pk.fit_predictor(pk.ordinal_learner(dls, "test_resnet", pretrained=False)).score
    assert (score.low, score.high) == (-1, 1)


def test_a_split_that_duplicates_prevent_names_their_option(own_eyes):
    for path in (own_eyes / "train_images").glob("tr*[1-9].png"):
        shutil.copy(own_eyes / "train_images/tr00000.png", path)
    with pytest.raises(pk.InputError, match="duplicates=False"):
        pk.ordinal_dls(own_eyes, size=32, folds=12)


def test_given_id_lists(eyes, tmp_path):
    (tmp_path / "valid.txt").write_text("tr00001,tr00002")
    (tmp_path / "train.txt").write_text("tr00003, tr00004, tr00005\n")
    dls = pk.ordinal_dls(eyes, size=32, valid_ids=tmp_path / "valid.txt", train_ids=tmp_path / "train.txt")
    assert (get_ids(dls.valid_ds), len(dls.train_ds)) == ({"tr00001", "tr00002"}, 3)


def test_statistics_come_from_the_training_rows(own_cells):
    def get_normalisation():
        return pk.rgby_dls(own_cells, size=32, valid_ids=["tr00000"]).after_batch.fs[-1].normalisation

    before = get_normalisation()
    write_image(own_cells / "train/tr00000_red.png", np.full((32, 32), 255, np.uint8))
    assert get_normalisation() == before


@pytest.mark.parametrize("job", ["cells", "eyes"])
def test_extra_rows_and_pseudo_labels_only_train(request, job, tmp_path, cli):
    data, first = request.getfixturevalue(job), request.getfixturevalue(f"{job}_run")
    make = pk.rgby_dls if job == "cells" else pk.ordinal_dls
    plain, more = make(data, size=32), make(data, size=32, extra=data, pseudo=first.path / "test-scores.csv")
    assert get_ids(more.valid_ds) == get_ids(plain.valid_ds)
    assert get_ids(more.train_ds).isdisjoint(
        get_ids(more.valid_ds)
    )  # The extra directory holds a duplicate of every row
    assert len(more.train_ds) == 2 * len(plain.train_ds) + 7
    assert (more.train.rows.targets[-7:] % 1 != 0).any()
    flags = ["--extra", data, "--pseudo", first.path / "test-scores.csv", "--epochs", 1, "--folds", 2]
    assert cli("train", data, "--out", tmp_path, *flags, *TINY_FLAGS)[0] == 0
    assert len(pd.read_csv(tmp_path / "oof.csv")) == len(pd.read_csv(data / "train.csv"))


def test_random_labels_with_duplicates_score_at_chance(tmp_path):
    data = pk.make_graded(tmp_path / "eyes", 240, 1, size=48)
    for number in range(120):
        shutil.copy(data / f"train_images/tr{number:05}.png", data / f"train_images/tr{number + 120:05}.png")
    frame = pd.read_csv(data / "train.csv").assign(diagnosis=np.tile(np.random.default_rng(0).integers(5, size=120), 2))
    run = pk.cross_validate(data, tmp_path / "run", 2, table=frame, epochs=2, rule="exact", **TINY)
    np.testing.assert_array_equal(*np.split(pd.read_csv(run.path / "oof.csv").fold.to_numpy(), 2))
    assert abs(run.score.value) < 0.27  # Three standard errors for 120 independent images


def test_training_from_a_runs_weights_keeps_its_split(eyes, eyes_run, tmp_path):
    larger = pk.train(eyes, tmp_path / "run", arch="test_resnet", weights=eyes_run.path, seed=5, epochs=1)
    assert pd.read_csv(larger.path / "oof.csv").id_code.equals(pd.read_csv(eyes_run.path / "oof.csv").id_code)
    with pytest.raises(pk.InputError, match="would leak"):
        pk.cross_validate(eyes, tmp_path / "folds", weights=eyes_run.path / "predictor")


def test_a_blend_averages_its_runs(eyes, eyes_run, tmp_path, cli):
    other = pk.train(
        eyes,
        tmp_path / "other",
        **TINY | {"size": 48},
        epochs=1,
        head="cumulative",
        valid_ids=eyes_run.path / "oof.csv",
    )
    assert cli("blend", eyes_run.path, other.path, "--out", tmp_path / "both", "--weights", "1,3")[0] == 0
    first, second, both = (
        pk.load_predictor(path).predict(eyes).scores for path in (eyes_run.path, other.path, tmp_path / "both")
    )
    np.testing.assert_allclose(both, (first + 3 * second) / 4, atol=1e-5)
