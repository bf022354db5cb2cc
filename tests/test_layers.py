"""Imports point down the layers, the lower layers import no torch, and importing changes no global state."""

import ast
from importlib.util import resolve_name

import pytest
from helpers import ROOT, python

LAYERS = [
    "base",
    "options",
    "decisions",
    "images",
    "samples",
    "datasets",
    "models",
    "inference",
    "evaluation",
    "loaders",
    "training",
    "reports",
    "runs",
    "cli",
]
PUBLIC_METHOD_IMPORTS = {"proteinkappa.evaluation.recalibration.recalibrate_predictor"}  # For Predictor.recalibrate
TORCH_LIBRARIES = {"torch", "fastai", "timm", "torchvision", "fasttransform", "safetensors"}
TORCH_FREE_LAYERS = set(LAYERS) - {"models", "inference", "loaders", "training", "runs"}


def find_imports(source, package):
    """Every module that `source` imports, relative or absolute, at any depth."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def find_violations(source, layer):
    for name in find_imports(source, f"proteinkappa.{layer}"):
        library, imported_layer, *_ = [*name.split("."), None]
        points_up = library == "proteinkappa" and imported_layer in LAYERS[LAYERS.index(layer) + 1 :]
        if (points_up and name not in PUBLIC_METHOD_IMPORTS) or (
            library in TORCH_LIBRARIES and layer in TORCH_FREE_LAYERS
        ):
            yield name


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    paths = list((ROOT / "proteinkappa" / layer).glob("*.py"))
    assert paths
    assert [(path.name, name) for path in paths for name in find_violations(path.read_text(), layer)] == []


@pytest.mark.parametrize(
    "source",
    [
        "from ..runs.recipes import Recipe",
        "import proteinkappa.cli.main",
        "def f():\n from proteinkappa import runs",
        "import torch.nn",
    ],
)
def test_every_form_of_import_is_seen(source):
    assert list(find_violations(source, "samples"))


def test_every_directory_is_a_layer():
    assert {path.name for path in (ROOT / "nbs/api").iterdir() if path.is_dir() and path.name[0] != "."} == set(LAYERS)


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("from proteinkappa.cli.main import main\ntry: main(['train', '--help'])\nexcept SystemExit: pass", "numpy"),
        (
            "pk.fit_cutpoints([0, 1], [0, 1]); pk.fit_thresholds([[0.1]], [[1]]); pk.audit(sys.argv[1]); pk.train; "
            "from proteinkappa.inference.manifest import read_manifest; run = pk.Run(sys.argv[2]); repr(run); "
            "read_manifest(run.path / 'predictor')",
            "torch",
        ),
        ("pk.load_predictor(sys.argv[2]).predict(sys.argv[1])", "fastai"),
    ],
    ids=["help", "data-and-runs", "prediction"],
)
def test_entry_points_do_not_import_unneeded_dependencies(eyes, eyes_run, code, absent):
    script = f"import sys, proteinkappa as pk; {code}\nprint({absent!r} in sys.modules)"
    assert python(script, eyes, eyes_run.path).split()[-1] == "False"


def test_importing_changes_no_global_setting():
    code = """
import logging, os, cv2, matplotlib, torch, timm, fastai.vision.all, PIL.Image
def get_state():
    return (cv2.getNumThreads(), torch.get_num_threads(), torch.initial_seed(), torch.backends.cudnn.benchmark,
        PIL.Image.MAX_IMAGE_PIXELS, dict.copy(matplotlib.rcParams), list(logging.root.handlers), dict(os.environ))
before = get_state()
from proteinkappa import *
print(get_state() == before)
"""
    assert python(code).strip() == "True"
