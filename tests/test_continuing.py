"""Training from the weights of a run: the same folds on the same rows, and any other data."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT, TINY

import proteinkappa as pk

FROZEN = {"epochs": 1, "lr": 1e-12}


def read_folds(run):
    return pd.read_csv(run.path / "oof.csv", index_col=0).fold


def get_first_filters(predictor):
    return [next(member.model.parameters()).detach() for member in predictor.members]


@pytest.fixture(scope="module")
def folds_run(eyes, tmp_path_factory):
    return pk.cross_validate(eyes, tmp_path_factory.mktemp("folds"), 3, epochs=1, **TINY)


@pytest.mark.parametrize("options", [{}, {"recipe": "accurate"}, {"folds": 3}])
def test_each_fold_keeps_its_split_and_starts_from_its_own_weights(eyes, folds_run, tmp_path, options):
    continued = pk.train(eyes, tmp_path, weights=folds_run, size=48, seed=9, **FROZEN, **options)
    pd.testing.assert_series_equal(read_folds(continued), read_folds(folds_run))
    torch.testing.assert_close(get_first_filters(continued.predictor), get_first_filters(folds_run.predictor))
    assert not any("group name" in note for note in continued.summary["notes"])


def test_new_rows_are_spread_over_the_folds(own_eyes, folds_run, tmp_path):
    more = pk.make_graded(tmp_path / "more", 30, 1, size=48, seed=5)
    table = pd.concat([pk.load_samples(own_eyes).to_frame(), pk.load_samples(more).to_frame().assign(id=np.arange(30))])
    folds = read_folds(pk.train(table, tmp_path / "run", weights=folds_run, size=32, **FROZEN))
    pd.testing.assert_series_equal(folds[:96], read_folds(folds_run), check_names=False)
    assert folds[96:].value_counts().min() >= 8


def test_another_split_of_the_same_rows_is_refused_or_within_one_fold(eyes, folds_run, tmp_path):
    folds = read_folds(folds_run)
    for options in ({"folds": 4}, {"valid_ids": list(folds.index[:40])}):
        with pytest.raises(pk.InputError, match="would leak"):
            pk.train(eyes, tmp_path, weights=folds_run, size=32, **options)
    single = pk.train(eyes, tmp_path, weights=folds_run, size=32, valid_ids=list(folds.index[folds == 2]), **FROZEN)
    torch.testing.assert_close(get_first_filters(single.predictor), get_first_filters(folds_run.predictor)[2:])


def test_a_learner_starts_from_the_model_of_its_fold(eyes, folds_run):
    learn = pk.ordinal_learner(pk.ordinal_dls(eyes, size=32, folds=3, fold=1), weights=folds_run)
    torch.testing.assert_close(next(learn.model.parameters()), get_first_filters(folds_run.predictor)[1])


def test_other_classes_and_channels_start_from_the_backbone(cells, folds_run, tmp_path):
    run = pk.train(cells, tmp_path, weights=folds_run, size=32, folds=2, **FROZEN)
    assert run.summary["rows"] == 64
    for adapted, source in zip(get_first_filters(run.predictor), get_first_filters(folds_run.predictor), strict=False):
        torch.testing.assert_close(adapted.sum(1), source.sum(1))


def test_a_refit_continues_a_run_on_the_same_rows(eyes, eyes_run, tmp_path):
    assert len(pk.train(eyes, tmp_path, weights=eyes_run, size=32, refit=True, **FROZEN).predictor.members) == 1


def test_a_transformer_continues_at_another_size(eyes, tmp_path):
    first = pk.train(eyes, tmp_path / "first", epochs=1, **TINY | {"arch": "test_vit"})
    assert pk.train(eyes, tmp_path / "next", weights=first, size=64, **FROZEN).summary["settings"]["size"] == 64


def test_a_format_1_run_keeps_its_validation_rows(tmp_path):
    old = pk.Run(shutil.copytree(ROOT / "tests/fixtures/format-1/runs/first", tmp_path / "old"))
    data = pk.make_graded(tmp_path / "eyes", 120, 3, size=32)
    run = pk.train(data, tmp_path / "run", weights=old, size=32, **FROZEN)
    assert set(read_folds(run).index) == set(read_folds(old).index)
