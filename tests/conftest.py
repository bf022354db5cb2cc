import gc
import os
import random
import shutil
import sys

# Tests run side by side, and torch's threads spin while they wait for a core.
os.environ.update(OMP_NUM_THREADS="1", MPLBACKEND="Agg")

import matplotlib.pyplot as plt
import pytest
from helpers import TINY

import proteinkappa as pk
from proteinkappa.cli.main import main
from proteinkappa.reports.page import _render_figure
from proteinkappa.reports.report import render_report


def pytest_collection_finish():
    gc.freeze()  # Each collection would otherwise scan every object of the imported libraries


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["PROTEINKAPPA_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)
    if torch := sys.modules.get("torch"):  # Tests of the lower layers do not import it
        torch.manual_seed(0)


@pytest.fixture(scope="session")
def cells(tmp_path_factory):
    return pk.make_rgby(tmp_path_factory.mktemp("cells"), 64, 7, size=32)


@pytest.fixture(scope="session")
def eyes(tmp_path_factory):
    return pk.make_graded(tmp_path_factory.mktemp("eyes"), 96, 7, size=48)


@pytest.fixture(autouse=True)
def skip_report(request, monkeypatch):
    """The report takes three quarters of a tiny run's time, so a test must ask for its text or its figures."""
    if not (marker := request.node.get_closest_marker("report")):
        monkeypatch.setattr("proteinkappa.runs.results.render_report", lambda _: "")
    elif not marker.kwargs.get("figures"):
        monkeypatch.setattr("proteinkappa.reports.page._render_figure", lambda figure, _: plt.close(figure) or "")


@pytest.fixture
def own_cells(cells, tmp_path):
    return shutil.copytree(cells, tmp_path / "cells")


@pytest.fixture
def own_eyes(eyes, tmp_path):
    return shutil.copytree(eyes, tmp_path / "eyes")


def train_with_report(data, out):
    """A shared run may be requested while a test has the report disabled."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("proteinkappa.runs.results.render_report", render_report)
        patch.setattr("proteinkappa.reports.page._render_figure", _render_figure)
        return pk.train(data, out, epochs=2, **TINY)


@pytest.fixture(scope="session")
def cells_run(cells, tmp_path_factory):
    return train_with_report(cells, tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="session")
def eyes_run(eyes, tmp_path_factory):
    return train_with_report(eyes, tmp_path_factory.mktemp("run"))


@pytest.fixture
def cli(capsys):
    """The command line in this process: its status, output and errors."""

    def run(*arguments):
        return main(list(map(str, arguments))), *capsys.readouterr()

    return run
