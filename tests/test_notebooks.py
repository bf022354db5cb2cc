"""Every notebook runs, in a process of its own, and the modules are exactly what they export."""

import json
import re
import shutil
import subprocess
import sys
import warnings

import nbdev.test
import pytest
from helpers import BIN, ROOT, run_in_fork

from proteinkappa.runs import results

NOTEBOOKS = sorted(path for path in (ROOT / "nbs").rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts)


def run_notebook(path):
    warnings.filterwarnings("error", category=DeprecationWarning, module="proteinkappa|__main__")
    warnings.filterwarnings("error", category=FutureWarning, module="proteinkappa|__main__")
    results.render_report = lambda _: ""  # Its own notebook and tests/test_report.py run it
    succeeded, _ = nbdev.test.test_nb(path, skip_flags=[])
    sys.exit(not succeeded)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.relative_to(ROOT / "nbs").as_posix())
def test_notebook_runs(path):
    assert run_in_fork(run_notebook, path) == 0, "run `nbdev-test` on this notebook for its traceback"


def test_modules_match_notebooks(tmp_path):
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs", symlinks=True)
    (tmp_path / "proteinkappa").mkdir()
    for name in ("pyproject.toml", "_quarto.yml", "proteinkappa/__init__.py"):
        shutil.copy(ROOT / name, tmp_path / name)
    subprocess.run([BIN / "nbdev-export"], cwd=tmp_path, check=True)

    def modules(root):
        return {path.relative_to(root): path.read_text() for path in (root / "proteinkappa").rglob("*.py")}

    assert modules(tmp_path) == modules(ROOT), "run `make export`"


def test_stored_outputs_are_small_and_hold_no_paths():
    for path in NOTEBOOKS:
        assert path.stat().st_size < 700_000, path
        for output in (output for cell in json.loads(path.read_text())["cells"] for output in cell.get("outputs", [])):
            text = json.dumps([output.get("text"), output.get("data", {}).get("text/plain")])
            assert not re.search(r"/tmp/|/home/|site-packages|\\r", text), path
