"""Train, save and predict both jobs in another virtual environment, and exchange predictors with this one.

python tests/check_environment.py VENV [--offline]

With --offline, the package is first installed from the offline directory, by running both Kaggle tutorials.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import tifffile

import proteinkappa as pk

TESTS = Path(__file__).parent
NO_NETWORK = """
import sys
def refuse(event, _):
    assert event not in ("socket.connect", "socket.getaddrinfo"), event
sys.addaudithook(refuse)
"""
OPTIONS = {"arch": "test_resnet", "pretrained": False, "epochs": 2, "size": 32, "precision": "fp32"}
BOTH_JOBS = f"""
import proteinkappa as pk
assert pk.read_image("lzw.tif").min() == 1
for job in ("eyes", "cells"):
    pk.train(job, f"other-{{job}}", **{OPTIONS!r})
    pk.load_predictor(f"this-{{job}}").predict(job).write_scores(f"{{job}}.csv")
"""


def run_code(python, root, code):
    environment = os.environ | {"HF_HOME": str(root / "empty"), "MPLBACKEND": "Agg"}
    command = [python, "-c", NO_NETWORK + code.replace('"/kaggle', f'"{root}')]
    subprocess.run(command, cwd=root, env=environment, check=True)


def check_kaggle_tutorials(python, root):
    def run_tutorial(name):
        cells = json.loads((TESTS.parent / "nbs/tutorials" / name).read_text())["cells"]
        run_code(python, root, "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"))

    uninstall = [python, "-m", "pip", "uninstall", "--quiet", "--yes", "proteinkappa", "imagecodecs"]
    subprocess.run(uninstall, cwd=root, check=True)
    pk.gather_offline(root / "input/proteinkappa-offline")
    pk.make_graded(root / "input/aptos2019-blindness-detection", 80, 20)
    run_tutorial("06_kaggle_train.ipynb")
    shutil.move(root / "working", root / "input/proteinkappa-train")
    run_tutorial("06_kaggle_train.ipynb")  # Once more, with its own output attached
    run_tutorial("07_kaggle_submit.ipynb")
    assert (root / "working/submission.csv").read_text() == (root / "working/run/submission.csv").read_text()


def check_both_jobs(python, root):
    tifffile.imwrite(root / "lzw.tif", np.full((8, 8), 65535, np.uint16), compression="lzw")
    for job, make_data in [("eyes", pk.make_graded), ("cells", pk.make_rgby)]:
        pk.train(make_data(root / job, 100, 20), root / f"this-{job}", **OPTIONS)
    run_code(python, root, BOTH_JOBS + (TESTS / "optimiser_contract.py").read_text())
    for job in ("eyes", "cells"):
        pk.load_predictor(root / f"other-{job}").predict(root / job).write_scores(root / "reloaded.csv")
        for actual, run in [(f"{job}.csv", f"this-{job}"), ("reloaded.csv", f"other-{job}")]:
            scores = (pd.read_csv(root / name, index_col=0) for name in (actual, f"{run}/test-scores.csv"))
            np.testing.assert_allclose(*scores, atol=0.02)


if __name__ == "__main__":
    interpreter = Path(sys.argv[1]).absolute() / "bin/python"
    with tempfile.TemporaryDirectory() as temporary:
        os.environ.update(PROTEINKAPPA_CACHE=f"{temporary}/cache", OMP_NUM_THREADS="1")
        if "--offline" in sys.argv:
            check_kaggle_tutorials(interpreter, Path(temporary))
        check_both_jobs(interpreter, Path(temporary))
    print(f"Both jobs train, save and predict in {sys.argv[1]}.")
