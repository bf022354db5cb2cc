"""A run's score is on one scale, is reported with its caveats, and comes with a full record."""

import html

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY, TINY_FLAGS, write_image
from sklearn.metrics import cohen_kappa_score
from torch import nn

import proteinkappa as pk

ROW_COUNT = 90


def compute_kappa(actual, predicted):
    return cohen_kappa_score(actual, predicted, weights="quadratic")


def read_report(run):
    return html.unescape((run.path / "report.html").read_text())


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Noise images whose brightness gives their grade."""
    directory, rng = tmp_path_factory.mktemp("brightness"), np.random.default_rng(0)
    rows = np.arange(ROW_COUNT)
    table = pd.DataFrame({"id": [f"image{row}" for row in rows], "grade": rows // 3 % 3, "fold": rows % 3})
    for id, grade in zip(table.id, table.grade, strict=True):
        write_image(
            directory / f"train/{id}.png", rng.normal(70 + 50 * grade, 20, (32, 32, 3)).clip(0, 255).astype("u1")
        )
    table.to_csv(directory / "train.csv", index=False)
    return directory


def train_fixed_models(data, out, gains, offsets, **options):
    """Each fold's model is its gain times the image's brightness, plus its offset."""

    def build_learner(dls):
        fold, layer = int(dls.valid.items[0].id.removeprefix("image")) % 3, nn.Linear(3, 1)
        layer.weight.data, layer.bias.data = torch.full((1, 3), gains[fold] / 3), torch.tensor([offsets[fold]])
        return pk.ordinal_learner(dls, nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), layer), lr=1e-12)

    settings = {"size": 32, "epochs": 1, "normalise": "dataset", "crop": False}
    return pk.train(data, out, learner_factory=build_learner, **settings, **options)


def test_offset_folds_are_aligned_and_a_collapsed_one_is_left_out(data, tmp_path):
    run = train_fixed_models(data, tmp_path, gains=[1, 0, 0.6], offsets=[-0.5, 1.0, 2.5], folds=3)
    oof, members = pd.read_csv(tmp_path / "oof.csv"), run.predictor.members
    assert (run.score.value, len(members), sorted(set(oof.fold))) == (1, 2, [0, 2])
    assert "Fold 2 of 3 collapsed" in repr(run)
    by_fold = oof.groupby(["fold", "grade"]).score.mean()
    np.testing.assert_allclose(by_fold[0], by_fold[2], atol=0.03)
    predictions = run.predictor.predict([data / f"train/{id}.png" for id in oof.id])
    np.testing.assert_allclose(predictions.scores, oof.score, atol=0.01)
    assert predictions.probabilities.argmax(1).tolist() == oof.grade.tolist()
    assert "chance" not in repr(run)


@pytest.mark.report
def test_the_record_has_the_groups_the_test_part_and_the_caveats(data, tmp_path):
    rows, table = np.arange(ROW_COUNT), pd.read_csv(data / "train.csv").drop(columns="fold")
    table = table.assign(
        split=np.repeat(["train", "val", "test"], [41, 33, 16]), patient=[f"p{row // 2}" for row in rows]
    )
    table.loc[[50, 80], "grade"] = [0, 0]  # Both images show a higher grade
    table.loc[51, "grade"] = 0
    run = train_fixed_models(data, tmp_path, gains=[1] * 3, offsets=[1.0] * 3, table=table)
    summary, report, oof = run.summary, read_report(run), pd.read_csv(tmp_path / "oof.csv")

    assert oof.id.tolist() == table.id[41:74].tolist()
    assert oof.group.tolist() == table.patient[41:74].tolist()
    assert compute_kappa(oof.grade, oof.predicted) == pytest.approx(run.score.value)
    assert (summary["settings"]["group"], summary["settings"]["group_count"]) == ("patient", 45)
    assert pd.read_csv(tmp_path / "label-issues.csv").id[:2].tolist() == ["image51", "image50"]

    assert summary["test"]["score"]["value"] == pytest.approx(compute_kappa(table.grade[74:], rows[74:] // 3 % 3))
    assert summary["test"]["rows"] == 16
    (leak,) = [note for note in summary["notes"] if "group" in note]  # Patient p20 is on both sides
    assert all(text in repr(run) and text in report for text in (leak, summary["test"]["measured_on"]))


def test_settings_are_recorded_as_they_were_used(eyes_run):
    settings = eyes_run.summary["settings"]
    assert all(
        settings[name] not in (None, "auto")
        for name in ["lr", "wd", "loss", "head", "normalise", "precision", "rule", "tta"]
    )
    assert (settings["loss"], len(settings["spread"])) == ("mse", 3)
    assert settings["augment"]["flip"] is True
    assert str(settings["lr"]) in read_report(eyes_run)


@pytest.mark.report
def test_a_model_at_chance_level_says_so(data, tmp_path):
    table = pd.read_csv(data / "train.csv").assign(grade=np.arange(ROW_COUNT) // 9 % 2)
    run = train_fixed_models(data, tmp_path, gains=[1] * 3, offsets=[1.0] * 3, table=table, folds=3)
    assert "no better than chance" in repr(run)
    assert "no better than chance" in read_report(run)


@pytest.mark.parametrize("job", ["eyes", "cells"])
def test_a_diverged_run_fails(request, job, tmp_path, cli):
    status, _, errors = cli(
        "train", request.getfixturevalue(job), "--out", tmp_path, "--lr", 30, "--epochs", 1, *TINY_FLAGS
    )
    assert (status, "--lr" in errors, (tmp_path / "submission.csv").exists()) == (1, True, False)


@pytest.mark.report
def test_classes_named_like_columns_get_unique_headers(own_cells, tmp_path):
    table = pd.read_csv(own_cells / "train.csv")
    table["Target"] = table.Target.str.replace("nucleus", "fold").str.replace("cytosol", "predicted")
    run = pk.train(own_cells, tmp_path / "run", table=table, epochs=1, **TINY)
    header = (run.path / "oof.csv").read_text().splitlines()[0].split(",")
    assert len(set(header)) == len(header) == 5 + len(run.summary["classes"])
    assert pd.read_csv(run.path / "oof.csv").fold.eq(0).all()
