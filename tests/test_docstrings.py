"""Every example in a docstring runs as it is written, on tiny synthetic data and a tiny backbone."""

import doctest
import importlib
import shutil
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import timm
from fastai.vision import all as fastai
from helpers import ROOT
from torch import nn

import proteinkappa as pk
from proteinkappa.training.tuned_learner import TunedLearner

pytestmark = [pytest.mark.filterwarnings("ignore:Glyph")]
MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for path in sorted((ROOT / "proteinkappa").rglob("*.py"))
    if ">>> " in path.read_text()
]


class MyNet(nn.Sequential):
    def __init__(self, class_count):
        super().__init__(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, class_count))


def build_learner(dls):
    return pk.rgby_learner(dls, MyNet(len(dls.vocab)))


class OptionalOutputChecker(doctest.OutputChecker):
    """An example that shows no result may display anything."""

    def check_output(self, expected, actual, flags):
        return not expected or super().check_output(expected, actual, flags)


@pytest.fixture(scope="module")
def workspace(cells, cells_run, eyes_run, tmp_path_factory):
    """The paths that the examples name."""
    root = tmp_path_factory.mktemp("examples")
    table = pd.read_csv(shutil.copytree(cells, root / "hpa") / "train.csv")
    table.assign(plate=table.index // 4).to_csv(root / "hpa/train.csv", index=False)
    for seed, name in enumerate(["aptos", "data", "other_hospital"], 1):
        pk.make_graded(root / name, 30, 2, size=32, seed=seed)
    for name in ("run", "runs/baseline", "runs/convnext", "runs/resnet"):
        shutil.copytree(eyes_run.path, root / name)
    summary = root / "runs/convnext/summary.json"
    summary.write_text(summary.read_text().replace("test_resnet", "convnext_atto"))
    shutil.copytree(cells_run.path, root / "cell_run")
    shutil.copy(root / "data/test_images/te00000.png", root / "photo.jpg")
    pk.fit_predictor(build_learner(pk.rgby_dls(cells, size=32))).save(root / "custom_run")
    return root


@pytest.fixture
def variables(workspace, cells, eyes, monkeypatch):
    """The variables that the examples use. Nothing is downloaded, and each fit takes one epoch."""
    monkeypatch.chdir(workspace)
    create_model, fit = timm.create_model, TunedLearner.fit
    monkeypatch.setattr(timm, "create_model", lambda _, **options: create_model("test_resnet", **options))
    monkeypatch.setattr(TunedLearner, "fit", lambda learn, _, *args, **options: fit(learn, 1, *args, **options))
    monkeypatch.setattr("proteinkappa.training.learners.find_weights", lambda *_: None)
    monkeypatch.setattr("proteinkappa.runs.offline.find_weights", lambda _: workspace / "photo.jpg")
    monkeypatch.setattr("proteinkappa.runs.offline._download_imagecodecs", lambda *_: None)
    rng = np.random.default_rng(0)
    grades, probabilities = rng.integers(5, size=60), rng.random((60, 3))
    yield {
        **{name: getattr(pk, name) for name in pk.__all__},
        **{name: getattr(fastai, name) for name in ("DataBlock", "MultiCategoryBlock", "RandomErasing")},
        **dict.fromkeys(["probs", "test_probs", "valid_probabilities", "test_probabilities"], probabilities),
        **dict.fromkeys(["targets", "train_targets", "valid_targets"], rng.random((60, 3)) < probabilities),
        "grades": grades,
        "scores": grades + rng.normal(size=60),
        "patients": np.arange(60) // 2,
        "get_x": fastai.ColReader(0),
        "get_y": fastai.ColReader(1),
        "my_loss": nn.BCEWithLogitsLoss(),
        "pk": pk,
        "np": np,
        "MyNet": MyNet,
        "build_learner": build_learner,
        "loaders": {"rgby": partial(pk.rgby_dls, cells, size=32), "ordinal": partial(pk.ordinal_dls, eyes, size=32)},
    }
    plt.close("all")


@pytest.mark.parametrize("module", MODULES)
def test_examples_run(module, variables):
    tests = [test for test in doctest.DocTestFinder().find(importlib.import_module(module)) if test.examples]
    assert tests
    for test in tests:
        source = "".join(example.source for example in test.examples)
        dls = variables["loaders"]["ordinal" if "ordinal_learner" in source else "rgby"]()
        test.globs = {**variables, "dls": dls}
        if "learn" in source.replace("learner", "") and "learn = " not in source:
            test.globs["learn"] = build_learner(dls)
        result = doctest.DocTestRunner(OptionalOutputChecker()).run(test)
        assert (result.failed, result.attempted > 0) == (0, True), test.name
