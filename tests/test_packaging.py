import os
import re
import shutil
import subprocess
import sys
import zipfile
from configparser import ConfigParser

import pytest
from helpers import BIN, ROOT, python

from proteinkappa.runs.offline import pack_wheel


def install(wheel, target):
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--target", target, wheel],
        check=True,
    )
    return {**os.environ, "PYTHONPATH": str(target)}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source archive, so that the archive is checked too."""
    source = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "proteinkappa", source / "proteinkappa", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "settings.ini", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE", "CHANGELOG.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", source], check=True, capture_output=True)
    return next((source / "dist").glob("*.whl"))


def test_the_demo_runs_from_the_wheel(wheel, tmp_path):
    with zipfile.ZipFile(wheel) as archive:
        assert "proteinkappa/py.typed" in archive.namelist()
        assert (
            "nbdev_test"
            not in archive.read(next(name for name in archive.namelist() if "entry_points" in name)).decode()
        )
    environment = install(wheel, tmp_path / "site")
    assert str(tmp_path) in python("import proteinkappa; print(proteinkappa.__file__)", env=environment, cwd=tmp_path)
    done = subprocess.run(
        [tmp_path / "site/bin/proteinkappa", "demo"],
        env=environment | {"HF_HUB_OFFLINE": "1"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("The data is synthetic") == 2
    scores = re.findall(r"^(?:macro F1|quadratic kappa) ([\d.]+) \(95%", done.stdout, re.MULTILINE)
    assert [float(score) > 0.7 for score in scores] == [True, True]
    assert len(list(tmp_path.glob("proteinkappa-demo/*-run/submission.csv"))) == 2


def test_the_offline_wheel_installs(tmp_path):
    environment = install(pack_wheel(tmp_path), tmp_path / "site")
    assert str(tmp_path) in python(
        "import proteinkappa.cli.main as m; print(m.__file__)", env=environment, cwd=tmp_path
    )
    assert (tmp_path / "site/bin/proteinkappa").exists()


def test_the_lower_bounds_are_the_versions_of_the_kaggle_check():
    settings = ConfigParser()
    settings.read(ROOT / "settings.ini")
    bounds = {bound.replace(">=", "==") for bound in settings["DEFAULT"]["requirements"].split()}
    unchecked = bounds - set((ROOT / "tests/kaggle/requirements.txt").read_text().split())
    assert [bound.partition("==")[0] for bound in unchecked] == ["imagecodecs"]  # It comes from the offline folder


def test_mypy_sees_the_lazy_names(tmp_path):
    (tmp_path / "user.py").write_text(
        "import proteinkappa as pk\nreveal_type(pk.fit_cutpoints([0], [0]))\npk.nothing\n"
    )
    found = subprocess.run([BIN / "mypy", tmp_path / "user.py"], cwd=ROOT, capture_output=True, text=True).stdout
    assert "rules.CutPoints" in found
    assert 'has no attribute "nothing"' in found
