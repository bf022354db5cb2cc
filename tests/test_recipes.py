"""The recipes and their options, through the command line."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY, TINY_FLAGS

import proteinkappa as pk
from proteinkappa.datasets.image_specs import create_image_spec
from proteinkappa.loaders.augment import AUGMENTATIONS, Augmentation, augment, sample_affine_maps, warp_randomly
from proteinkappa.models.geometry import apply_affine
from proteinkappa.runs import fold_training
from proteinkappa.runs.planning import choose_refit, plan_run
from proteinkappa.runs.recipes import choose_recipe
from proteinkappa.samples.hpa import HPA_LEADERBOARD_SHARES, HPA_MEAN
from proteinkappa.training.history import HistoryCallback


@pytest.mark.report
def test_protein_reference_applies_hpa_constants(own_cells, tmp_path, cli):
    frame = pd.read_csv(own_cells / "train.csv")
    frame.assign(Target=[f"{row % 28} 0" if row % 28 else "0" for row in range(64)]).to_csv(
        own_cells / "train.csv", index=False
    )
    assert (
        cli("train", own_cells, "--out", tmp_path / "run", "--recipe", "reference", "--epochs", 3, *TINY_FLAGS)[0] == 0
    )
    run = pk.Run(tmp_path / "run")
    names = {path.stem.removeprefix("submission") for path in run.path.glob("submission*.csv")}
    assert names == {"", "-zero-logit", "-given-shares", "-mixed", "-training-shares"}
    assert all(pd.read_csv(path).Predicted.notna().all() for path in run.path.glob("submission*.csv"))
    assert run.summary["settings"]["shares"] == list(HPA_LEADERBOARD_SHARES)
    assert run.summary["classes"][27]["title"] == "Rods & rings"
    assert (run.predictor.members[0].normalisation.mean, run.predictor.rule.method) == (HPA_MEAN, "soft_f1_cv")


def describe_run(run, learn):
    """What the options under test became, read from the learner that trained and from the saved predictor."""
    predictor, loader = run.predictor, learn.dls.train
    (member, *_), augment = predictor.members, next(each for each in loader.after_batch.fs if hasattr(each, "settings"))
    return {
        "loss": type(learn.loss_func),
        "rule": predictor.rule.method,
        "tta": member.tta,
        "cache": loader.reader.store.cache,
        "epoch_count": len(run.summary["history"][0]),
        "mixup": hasattr(learn, "device_mix_up") and learn.device_mix_up.concentration,
        "average": hasattr(learn, "weight_averaging") and learn.weight_averaging.decay,
        **{name: getattr(loader, name) for name in ("sampling", "oversample")},
        **{name: getattr(member.model.spec, name) for name in ("pool", "head", "hidden")},
        **{name: getattr(augment.settings, name) for name in ("cutout", "flip")},
    }


@pytest.mark.parametrize(
    ("job", "flags", "expected"),
    [
        (
            "cells",
            "--recipe accurate --valid-share 0.2 --loss focal_lovasz --pool avgmax --mixup 0.4 --cache memory",
            {"loss": pk.FocalLovaszLoss, "pool": "avgmax", "mixup": 0.4, "cache": "memory", "tta": "dihedral"},
        ),
        (
            "cells",
            "--loss asymmetric --pool gem --oversample nucleus=3 --augment cutout=3,flip=false --rule exact",
            {"loss": pk.AsymmetricLoss, "pool": "gem", "oversample": {"nucleus": 3}, "cutout": 3, "flip": False}
            | {"rule": "exact"},
        ),
        (
            "eyes",
            "--recipe reference --sampling balanced --cache none",
            {"loss": pk.KappaLoss, "head": "softmax", "rule": "argmax", "sampling": "balanced", "cache": "none"},
        ),
        (
            "eyes",
            "--recipe reference --head bounded --kappa-epochs 1",
            {"loss": pk.GradeRegressionLoss, "head": "bounded", "rule": "round", "epoch_count": 3},
        ),
        (
            "eyes",
            "--recipe reference --loss cross_entropy_kappa --rule moments",
            {"loss": pk.CrossEntropyKappaLoss, "rule": "moments", "tta": "none"},
        ),
        (
            "eyes",
            "--recipe accurate --valid-share 0.2 --head cumulative --average 0.9 --mixup 0.4",
            {"loss": pk.GradeCrossEntropy, "head": "cumulative", "average": 0.9, "mixup": 0.4},
        ),
    ],
)
def test_options_reach_the_learner_and_the_saved_predictor(request, job, flags, expected, tmp_path, cli, monkeypatch):
    data, learners, create = request.getfixturevalue(job), [], fold_training.create_fold_learner
    monkeypatch.setattr(
        fold_training, "create_fold_learner", lambda *args: learners.append(create(*args)) or learners[0]
    )
    status, _, errors = cli("train", data, "--out", tmp_path / "run", "--epochs", 2, *flags.split(), *TINY_FLAGS)
    assert status == 0, errors
    actual = describe_run(pk.Run(tmp_path / "run"), *learners)
    assert {name: actual[name] for name in expected} == expected
    assert cli("predict", tmp_path / "run", data, "--out", tmp_path / "again.csv")[0] == 0
    assert (tmp_path / "again.csv").read_text() == (tmp_path / "run/submission.csv").read_text()


@pytest.mark.parametrize(
    ("columns", "options", "fold_count"),
    [
        ({}, {}, 5),
        ({}, {"folds": 2}, 2),
        ({}, {"valid_share": 0.2}, 1),
        ({}, {"valid_ids": ["tr00001", "tr00002"]}, 1),
        ({"site": np.arange(96) % 3}, {"group": "site"}, 3),
        ({"fold": np.arange(96) % 3 - 1}, {}, 2),
        ({"is_valid": np.arange(96) < 20}, {}, 1),
    ],
)
def test_accurate_cross_validates_unless_the_split_is_given(eyes, tmp_path, columns, options, fold_count):
    table = pd.read_csv(eyes / "train.csv").assign(**columns)
    assert len(plan_run(eyes, tmp_path, {"table": table, "recipe": "accurate", **options, **TINY})[1]) == fold_count


@pytest.mark.parametrize(
    ("site_count", "options", "is_refitted"),
    [(3, {}, True), (3, {"refit": False}, False), (3, {"valid_share": 0.3}, False), (24, {}, False)],
)
def test_few_groups_are_refitted_by_default(eyes, tmp_path, site_count, options, is_refitted):
    table = pd.read_csv(eyes / "train.csv").assign(site=np.arange(96) % site_count)
    options = {"table": table, "group": "site", "epochs": 1, **options, **TINY}
    assert choose_refit(plan_run(eyes, tmp_path, options)[1], options) == is_refitted
    if is_refitted:
        run = pk.train(eyes, tmp_path, **options)
        assert (len(run.predictor.members[0].provenance.digests), run.summary["settings"]["refit"]) == (96, True)


@pytest.mark.parametrize(("enlarge", "size"), [(1, 40), (1.5, 40), (2, 64), (0.5, 32), (9, 100)])
def test_enlarged_size_is_a_multiple_of_the_backbone_stride(tmp_path, enlarge, size):
    assert create_image_spec(pk.load_samples(pk.make_rgby(tmp_path, 3, 1, size=40)), 100, enlarge=enlarge).size == size


@pytest.mark.parametrize(
    "flags",
    [
        "--recipe finest",
        "--arch nonet",
        "--epochs 0",
        "--bs 0",
        "--size 2",
        "--folds 1",
        "--folds 500",
        "--rule top",
        "--tta all",
        "--loss focal",
        "--pool max",
        "--lr -1",
        "--dropout 2",
        "--augment spin=1",
        "--rule argmax",
        "--max-hours 0",
        "--group none",
        "--valid-share 1",
        "--precision fp8",
        "--spread 1,2",
        "--normalise no",
        "--weights nowhere",
        "--lr 1e30",
    ],
)
def test_invalid_option_prints_one_error(eyes, tmp_path, cli, flags):
    status, _, errors = cli("train", eyes, "--out", tmp_path, *TINY_FLAGS, *flags.split())
    assert (status, errors.count("Error: ")) == (1, 1)
    option, value = flags.removeprefix("--").split()
    names = [option, option.replace("-", "_"), repr(value.split("=")[0]), *[value] * (len(value) > 2)]
    assert any(name in errors.partition("Error: ")[2] for name in names)
    assert not (tmp_path / "summary.json").exists()


@pytest.mark.parametrize(
    "name",
    [
        "flip",
        "mirror",
        "transpose",
        "rotate",
        "zoom",
        "stretch",
        "shift",
        "shear",
        "crop",
        "pad",
        "brightness",
        "contrast",
        "gamma",
        "noise",
        "p_grey",
        "gain",
        "p_patchy",
        "cutout",
    ],
)
def test_augmentation_parameters_differ_between_samples(name):
    torch.manual_seed(0)
    batch = torch.rand(1, 3, 32, 32).repeat(16, 1, 1, 1)
    before = batch.clone()
    changed = augment(batch, Augmentation(**{name: {"rotate": 30, "shear": 16, "cutout": 5}.get(name, 0.4)}))
    assert changed.std(0).max() > 0.01
    assert torch.equal(batch, before)


def test_flips_and_transposes_are_the_eight_symmetries():
    torch.manual_seed(0)
    image = torch.rand(1, 1, 8, 8)
    augmented = augment(image.repeat(200, 1, 1, 1), Augmentation(flip=True, transpose=True))
    expected = torch.cat([each.rot90(turns, (2, 3)) for each in (image, image.flip(2)) for turns in range(4)])
    distance, nearest = torch.cdist(augmented.flatten(1), expected.flatten(1)).min(1)
    assert distance.max() < 0.01
    assert len(nearest.unique()) == 8
    assert all(augment(augmented, settings).isfinite().all() for settings in AUGMENTATIONS.values())


def test_copied_flips_equal_resampled_ones():
    batch, settings = torch.rand(40, 2, 6, 6), pk.Augmentation(flip=True, transpose=True)
    torch.manual_seed(1)
    expected = apply_affine(batch, sample_affine_maps(batch, settings))
    torch.manual_seed(1)
    torch.testing.assert_close(warp_randomly(batch, settings), expected)


def test_mirror_flips_only_horizontally():
    image = torch.rand(1, 1, 8, 8)
    augmented = augment(image.repeat(40, 1, 1, 1), Augmentation(mirror=True))
    distance, nearest = torch.cdist(augmented.flatten(1), torch.cat([image, image.flip(3)]).flatten(1)).min(1)
    assert distance.max() < 0.01
    assert nearest.unique().tolist() == [0, 1]


def test_minimal_augmentation_preserves_orientation_and_colour():
    image = torch.zeros(1, 3, 32, 32)
    image[:, 0, :16, :16] = 0.5
    augmented = augment(image.repeat(40, 1, 1, 1), AUGMENTATIONS["minimal"])
    torch.testing.assert_close(augmented[..., 8::16, 8::16], image[..., 8::16, 8::16].expand(40, -1, -1, -1))


@pytest.mark.parametrize("name", ["fast", "accurate"])
@pytest.mark.parametrize(("task", "loss"), [("multilabel", None), ("ordinal", "mse")])
def test_image_kind_selects_crop_and_views_for_either_job(name, task, loss):
    fundus, radiograph, other = (
        choose_recipe(name, task, image_kind=kind) for kind in ("fundus", "radiograph", "other")
    )
    assert (fundus.crop, radiograph.crop, other.crop) == (True, False, False)
    assert (radiograph.usual_tta, other.usual_tta) == ("mirror", "mirror")
    assert radiograph.loss == other.loss == loss
    overridden = choose_recipe(name, task, image_kind="other", crop=True, tta="flips")
    assert (overridden.crop, overridden.tta) == (True, "flips")


def test_early_stopping_restores_the_best_epoch(eyes):
    scores, weights = iter([0.1, 0.5, 0.2, 0.3, 0.4, 0.9]), []

    class ScriptedMetric(pk.QuadraticKappa):
        @property
        def value(self):
            return self.score

        def accumulate(self, learn):
            self.score = next(scores)
            weights.append(learn.model.head[-2].weight.clone())

    learn, history = (
        pk.ordinal_learner(pk.ordinal_dls(eyes, size=32), TINY["arch"], pretrained=False, metrics=ScriptedMetric()),
        HistoryCallback(keep_best=True, patience=2),
    )
    pk.fit_stages(learn, [pk.Stage(6, "flat")], cbs=[history])
    assert len(history.records) == 5
    assert torch.equal(learn.model.head[-2].weight, weights[1])


def test_frozen_stage_trains_only_the_head_and_normalisation_layers(eyes):
    learn = pk.ordinal_learner(
        pk.ordinal_dls(eyes, size=32), TINY["arch"], pretrained=False, lr=5e-4, spread=(0.1, 1 / 3, 1)
    )
    before = {name: weight.clone() for name, weight in learn.model.named_parameters() if weight.ndim > 1}
    pk.fit_stages(learn, pk.REFERENCE_CYCLES[:1])
    assert [name for name, weight in before.items() if not torch.equal(weight, learn.model.get_parameter(name))] == [
        "head.1.weight"
    ]
    np.testing.assert_allclose([group["lr"] for group in learn.opt.param_groups], [5e-5, 5e-4 / 3, 5e-4])


@pytest.mark.parametrize("name", ["fast", "accurate"])
@pytest.mark.parametrize("task", ["multilabel", "ordinal"])
def test_a_recipe_leaves_the_learning_rate_to_the_backbone(name, task):
    assert choose_recipe(name, task, arch="resnet34").lr is None


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, 3e-4),
        ({"arch": "convnext_atto.d2_in1k"}, 3e-4),
        ({"arch": "resnet18"}, None),
        ({"pretrained": False}, None),
        ({"arch": "resnet18", "lr": 1e-2}, 1e-2),
    ],
)
def test_the_fast_learning_rate_applies_only_to_its_pretrained_backbone(changes, expected):
    assert choose_recipe("fast", "ordinal", image_kind="radiograph", **changes).lr == expected


@pytest.mark.parametrize(
    ("name", "row_count", "changes", "expected"),
    [
        ("fast", 3000, {}, (32, 7.6e-4)),
        ("fast", 1000, {}, (16, 5.4e-4)),
        ("fast", 20, {}, (8, 3.8e-4)),
        ("fast", 20, {"bs": 64}, (64, 7.6e-4)),
        ("fast", 20, {"lr": 1e-3}, (32, 1e-3)),
        ("fast", 20, {"arch": "resnet34"}, (32, None)),
        ("reference", 20, {}, (32, 1e-4)),
    ],
)
def test_few_rows_reduce_the_batch_size_and_learning_rate_unless_either_is_given(name, row_count, changes, expected):
    recipe = choose_recipe(name, "ordinal", row_count=row_count, **changes)
    assert (recipe.bs, recipe.lr) == expected
