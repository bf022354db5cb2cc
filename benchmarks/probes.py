"""Measure the throughput of one library in this process, and print images per second as JSON."""

import argparse
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import Any

import torch
from fastai.vision import all as fastai

import proteinkappa as pk
from benchmarks import baseline
from proteinkappa import ordinal_dls, ordinal_learner, rgby_dls, rgby_learner
from proteinkappa.base.threads import get_core_count, map_with_prefetch
from proteinkappa.images.reading import RGBY


@dataclass
class Probe:
    is_baseline: bool
    root: Path
    device: torch.device
    arch: str
    bs: int

    @property
    def has_channel_files(self) -> bool:
        return (self.root / "train").is_dir()

    def read_clock(self) -> float:
        """The time in seconds, once the device is idle."""
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def time_call(self, function: Callable[[], object]) -> float:
        """The seconds until `function` returns and the device is idle."""
        start_time = self.read_clock()
        function()
        return self.read_clock() - start_time

    def create_dls(self) -> Any:
        if not self.is_baseline:
            return (rgby_dls if self.has_channel_files else ordinal_dls)(self.root, bs=self.bs, device=self.device)
        options: dict[str, Any] = {"bs": self.bs, "device": self.device, "num_workers": get_core_count()}
        if self.has_channel_files:
            return baseline.create_channel_dls(self.root, RGBY, 256, **options)
        return baseline.create_photo_dls(self.root, 224, **options)

    def create_learner(self, **options: Any) -> Any:
        dls = self.create_dls()
        if self.is_baseline:
            channel_count = 4 if self.has_channel_files else 3
            learn = fastai.vision_learner(dls, self.arch, pretrained=False, n_in=channel_count, normalize=False)
            learn = learn.to_fp16() if self.device.type == "cuda" else learn
        else:
            create = rgby_learner if self.has_channel_files else ordinal_learner
            learn = create(dls, self.arch, pretrained=False, **options)
        learn.logger = fastai.noop
        return learn.remove_cb(fastai.ProgressCallback)

    def measure_loader(self) -> dict[str, float]:
        """From the directory to the end of the first pass over all rows; then further training passes."""

        def count_images(dl: Any) -> int:
            return sum(len(batch[0]) for batch in dl)

        start_time = time.perf_counter()
        dls = self.create_dls()
        train_count, valid_count = map(count_images, dls.loaders)
        cold_seconds = time.perf_counter() - start_time
        warm_seconds = sorted(self.time_call(lambda: count_images(dls.train)) for _ in range(3))[1]
        return {"cold": (train_count + valid_count) / cold_seconds, "warm": train_count / warm_seconds}

    def measure_second_epoch(self, learn: Any) -> float:
        """The images per second in the second epoch of a fit."""
        train_dl, learn.dls.valid = learn.dls.train, []
        end_times: list[float] = []
        learn.fit(2, cbs=fastai.Callback(after_epoch=lambda _: end_times.append(self.read_clock())))
        return len(train_dl) * train_dl.bs / (end_times[1] - end_times[0])

    def measure_epoch(self) -> dict[str, float]:
        """A training epoch; the same steps on one batch that stays on the device; and an epoch with CUDA graphs."""
        learn = self.create_learner()
        rates = {"epoch": self.measure_second_epoch(learn)}
        if self.is_baseline:
            return rates
        train_dl = learn.dls.train
        batches = list(repeat(train_dl.one_batch(), len(train_dl)))
        learn.dls.loaders[0] = fastai.TfmdDL(batches, bs=None, num_workers=0, device=self.device)
        rates["one batch repeated"] = len(train_dl) * train_dl.bs / self.time_call(lambda: learn.fit(1))
        if self.device.type == "cuda":
            rates["CUDA graphs"] = self.measure_second_epoch(self.create_learner(cuda_graphs=True))
        return rates

    def measure_predict(self) -> dict[str, float]:
        """Eight views of full-size files; and decoding alone."""
        learn, files = self.create_learner(), pk.load_samples(self.root).files
        if self.is_baseline:
            table = fastai.pd.read_csv(self.root / "train.csv", dtype=str)
            return {"predict": len(table) / self.time_call(lambda: learn.tta(dl=learn.dls.test_dl(table), n=7))}
        predictor = pk.fit_predictor(learn, tta="dihedral")
        if self.device.type == "cuda":
            predictor.predict(files[:256], device=self.device)  # cuDNN selects its kernels on the first call
        calls = {
            "predict": lambda: predictor.predict(files, device=self.device),
            "precision=auto": lambda: predictor.predict(files, device=self.device, precision="auto"),
            "decode": lambda: sum(1 for _ in map_with_prefetch(predictor.members[0].spec.load, files)),
        }
        return {name: len(files) / self.time_call(call) for name, call in calls.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["loader", "epoch", "predict"])
    parser.add_argument("library", choices=["proteinkappa", "fastai"])
    parser.add_argument("root", type=Path)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--arch", default="resnet34")
    parser.add_argument("--bs", type=int, default=16)
    parser.add_argument("--cudnn-autotuning", action="store_true")
    arguments = parser.parse_args()
    if arguments.cudnn_autotuning:
        torch.backends.cudnn.benchmark = True
    probe = Probe(arguments.library == "fastai", arguments.root, arguments.device, arguments.arch, arguments.bs)
    print("\n" + json.dumps(getattr(probe, f"measure_{arguments.part}")()))
