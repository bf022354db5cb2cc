"""Paths keep their drive and separators on Windows, which `ntpath` simulates."""

import ntpath
import os
import sys
from types import SimpleNamespace

import pytest

from proteinkappa.samples.layouts import Layout
from proteinkappa.samples.unlabelled import as_unlabelled


@pytest.fixture(autouse=True)
def simulate_windows(monkeypatch):
    windows = SimpleNamespace(**vars(os) | {"path": ntpath, "sep": "\\"})
    for name, module in list(sys.modules.items()):
        if name.startswith("proteinkappa.samples.") and hasattr(module, "os"):
            monkeypatch.setattr(module, "os", windows)


@pytest.mark.parametrize("directories", [["C:\\data"] * 2, ["C:\\data", "D:\\plates\\1"], ["\\\\server\\share\\x"] * 2])
def test_list_of_channel_files_keeps_its_drives(directories):
    expected = [
        (f"{directory}\\{id}_red.png", f"{directory}\\{id}_green.png")
        for directory, id in zip(directories, "ab", strict=True)
    ]
    images = as_unlabelled([path for files in expected for path in files], Layout(("red", "green")))
    assert (images.ids, images.sources) == (["a", "b"], expected)


@pytest.mark.parametrize(
    ("paths", "expected"),
    [(["C:\\x\\0\\a.png", "C:\\x\\1\\a.png"], ["0/a", "1/a"]), (["C:\\a.png", "D:\\a.png"], ["C:/a", "D:/a"])],
)
def test_equal_names_get_distinct_ids(paths, expected):
    images = as_unlabelled(paths)
    assert (images.ids, images.sources) == (expected, paths)
