"""Released names keep working, public names are documented, and options follow from their declarations."""

import inspect
import json
import re
from typing import get_args

import pytest
from helpers import ROOT

import proteinkappa as pk
from proteinkappa.images.cache import ImageStore
from proteinkappa.images.kinds import IMAGE_KINDS
from proteinkappa.loaders.augment import AUGMENTATIONS
from proteinkappa.models.devices import PRECISIONS
from proteinkappa.models.heads import HEADS
from proteinkappa.models.tta import VIEWS
from proteinkappa.options import data as data_options
from proteinkappa.options import training as training_options
from proteinkappa.training.losses import LOSSES

RELEASED = json.loads((ROOT / "tests/fixtures/format-1/public-names.json").read_text())


def get_parameter_names(name):
    value = getattr(pk, name)
    return list(inspect.signature(value).parameters) if callable(value) and value is not pk.InputError else []


def test_released_names_keep_their_parameters():
    missing = {name: set(parameters.split()) - set(get_parameter_names(name)) for name, parameters in RELEASED.items()}
    assert {name: parameters for name, parameters in missing.items() if parameters} == {}
    with pytest.raises(AttributeError):
        _ = pk.rgby_learners


def test_public_functions_document_each_parameter_and_an_example():
    docs = {name: inspect.getdoc(getattr(pk, name)) for name in pk.__all__ if inspect.isfunction(getattr(pk, name))}
    missing = [
        (name, part)
        for name, doc in docs.items()
        for part in ["Examples", *get_parameter_names(name)]
        if not re.search(rf"^(\w+, )*\**{part}(, \w+)*( :|$)", doc, re.MULTILINE)
    ]
    assert missing == []


@pytest.mark.parametrize(
    ("choices", "implemented"),
    [
        ("AugmentationName", AUGMENTATIONS),
        ("HeadName", HEADS),
        ("ImageKindName", IMAGE_KINDS),
        ("LossName", LOSSES),
        ("Precision", ["auto", *PRECISIONS]),
        ("TTAName", VIEWS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_declared_choices_are_the_implemented_ones(choices, implemented):
    assert set(get_args((vars(data_options) | vars(training_options))[choices])) == set(implemented)


def test_a_signature_shows_types_and_defaults():
    parameters = inspect.signature(pk.train).parameters
    assert (parameters["seed"].annotation, parameters["seed"].default, parameters["recipe"].default) == (int, 0, "fast")
    assert inspect.signature(pk.rgby_learner).parameters["clip"].default == 1
    assert "options" not in parameters


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epoch": 3}, "Did you mean 'epochs'"),
        ({"pool": "gme"}, "Choose from: body"),
        ({"loss": "smooth_L1"}, "Did you mean 'smooth_l1'"),
        ({"loss": "focal"}, "ordinal loss"),
        ({"augment": {"rotat": 3}}, "Did you mean 'rotate'"),
        ({"arch": "resnet_18"}, "Did you mean 'resnet18'"),
        ({"recipe": "acurate"}, "Did you mean 'accurate'"),
        ({"rule": "exakt"}, "Did you mean 'exact'"),
        ({"devices": ["gpu"]}, "Unknown device"),
        ({"bs": "32"}, "`bs` must be int"),
    ],
)
def test_a_mistyped_option_is_refused_before_images_are_cached(eyes, tmp_path, monkeypatch, options, message):
    monkeypatch.delattr(ImageStore, "fill")
    with pytest.raises(pk.InputError, match=message):
        pk.train(eyes, tmp_path / "run", cache="none", **options)
