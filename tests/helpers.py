"""What several test files share."""

import gc
import multiprocessing
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import cv2
import pytest

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
TINY = {"arch": "test_resnet", "pretrained": False, "size": 32}
TINY_FLAGS = ["--arch", "test_resnet", "--no-pretrained", "--size", "32"]
PRELOADED_MODULES = [
    "fastai.vision.all",
    "nbdev.test",
    "proteinkappa.runs.aggregation",
    "proteinkappa.runs.training",
    "helpers",
]


def start(*arguments, **options):
    """The command line, in a process of its own."""
    command = [BIN / "proteinkappa", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def command(*arguments, **options):
    process = start(*arguments, **options)
    out, err = process.communicate(timeout=300)
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def python(code, *arguments, **options):
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def call_with_frozen_heap(function, *arguments):
    gc.freeze()  # A collection of the inherited objects copies their pages, and takes longer than most notebooks
    function(*arguments)


def run_in_fork(function, *arguments):
    """Call `function` in a fork of a server process that has imported the slow libraries, and return the exit code."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    process = context.Process(target=call_with_frozen_heap, args=(function, *arguments))
    process.start()
    process.join()
    return process.exitcode


def plant_overflow(epoch, step, *, in_training=True):
    """A callback that makes the first layer's outputs overflow in one batch."""
    from fastai.callback.core import Callback

    def add_hook(callback):
        if (callback.epoch, callback.iter, callback.training) == (epoch, step, in_training):
            layer = next(each for each in callback.model.modules() if hasattr(each, "kernel_size"))
            hook = layer.register_forward_hook(
                lambda _, __, outputs: hook.remove() or (outputs * 1e9).half().to(outputs)
            )

    return Callback(before_batch=add_hook)


def write_image(path, pixels, *flags):
    """Save height x width (x RGB or RGBA) pixels through OpenCV."""
    path.parent.mkdir(parents=True, exist_ok=True)
    ordered = pixels if pixels.ndim == 2 else pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]
    path.write_bytes(cv2.imencode(path.suffix.lower(), ordered, list(flags))[1].tobytes())
    return path


def snapshot(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@contextmanager
def browser_page():
    from playwright.sync_api import sync_playwright

    found = shutil.which("google-chrome") or shutil.which("chromium")
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the browser tests need chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=found, args=["--disable-quic"])
        yield browser.new_page(viewport={"width": 1200, "height": 900})
        browser.close()
