"""What an informed user writes in plain fastai. This module does not import proteinkappa.

python -m benchmarks.baseline NAME DIRECTORY SUBMISSION
"""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd
import timm
import torch
from fastai.vision import all as fastai
from scipy.optimize import minimize
from sklearn.metrics import cohen_kappa_score, f1_score

BACKBONE = "convnext_atto.d2_in1k"


def create_photo_dls(
    root: Path, size: int = 224, bs: int = 32, *, multilabel: bool = False, flip_vert: bool = True, **options: Any
) -> Any:
    """Loaders for a table whose first two columns are the id and the label."""
    suffix = next((root / "train_images").iterdir()).suffix
    table = pd.read_csv(root / "train.csv", converters={0: str})
    block = fastai.DataBlock(
        blocks=(fastai.ImageBlock, fastai.MultiCategoryBlock if multilabel else fastai.RegressionBlock),
        get_x=fastai.ColReader(table.columns[0], pref=root / "train_images", suff=suffix),
        get_y=fastai.ColReader(table.columns[1], label_delim=" " if multilabel else None),
        splitter=fastai.RandomSplitter(0.1, seed=0),
        item_tfms=fastai.Resize(size),
        batch_tfms=fastai.aug_transforms(flip_vert=flip_vert),
    )
    return block.dataloaders(table, bs=bs, **options)


def read_channels(stem: str, channels: Sequence[str], size: int) -> Any:
    planes: list[Any] = [cv2.imread(f"{stem}_{name}.png", cv2.IMREAD_GRAYSCALE) for name in channels]
    resized = [cv2.resize(plane, (size, size), interpolation=cv2.INTER_AREA) for plane in planes]
    return fastai.TensorImage(torch.from_numpy(np.stack(resized)))


def create_channel_dls(
    root: Path, channels: Sequence[str], size: int, bs: int, splitter: Any = None, **options: Any
) -> Any:
    """Loaders for samples with one file per channel."""
    read = partial(read_channels, channels=channels, size=size)
    block = fastai.DataBlock(
        blocks=(fastai.TransformBlock(type_tfms=read, batch_tfms=fastai.IntToFloatTensor), fastai.MultiCategoryBlock),
        get_x=fastai.ColReader("Id", pref=root / "train"),
        get_y=fastai.ColReader("Target", label_delim=" "),
        splitter=splitter or fastai.RandomSplitter(0.1, seed=0),
        batch_tfms=[*fastai.aug_transforms(flip_vert=True, max_rotate=30, max_warp=0), fastai.Normalize()],
    )
    return block.dataloaders(pd.read_csv(root / "train.csv", dtype=str), bs=bs, **{"num_workers": 2, **options})


def predict_test_rows(learn: Any, root: Path) -> tuple[pd.DataFrame, Any]:
    """The sample submission, and the outputs for its rows."""
    sample = pd.read_csv(root / "sample_submission.csv", dtype=str)
    suffix = next((root / "test_images").iterdir()).suffix
    files = [root / "test_images" / f"{id}{suffix}" for id in sample.iloc[:, 0]]
    return sample, learn.get_preds(dl=learn.dls.test_dl(files))[0].numpy()


def predict_grades(learn: Any, root: Path) -> pd.DataFrame:
    """A submission, with cut-points that Nelder-Mead fits on the validation rows."""
    scores, grades = (tensor.flatten().numpy() for tensor in learn.get_preds())

    def compute_loss(cutpoints: Any) -> float:
        return -cohen_kappa_score(grades.astype(int), np.digitize(scores, np.sort(cutpoints)), weights="quadratic")

    cutpoints = np.sort(minimize(compute_loss, [0.5, 1.5, 2.5, 3.5], method="Nelder-Mead").x)
    sample, test_scores = predict_test_rows(learn, root)
    return sample.assign(**{sample.columns[1]: np.digitize(test_scores.flatten(), cutpoints)})


def train_grades(root: Path, *, flip_vert: bool) -> pd.DataFrame:
    """Stock fastai for grades."""
    learn = fastai.vision_learner(create_photo_dls(root, flip_vert=flip_vert), BACKBONE, y_range=(-0.5, 4.5))
    learn.fine_tune(4, 1e-2)
    return predict_grades(learn, root)


def train_tuned_grades(root: Path) -> pd.DataFrame:
    """Plain fastai with timm's own head, gradient clipping and a learning rate that suits ConvNeXt."""
    dls = create_photo_dls(root, 192)
    dls.add_tfms([fastai.Normalize.from_stats(*fastai.imagenet_stats)], "after_batch")
    model = timm.create_model(BACKBONE, pretrained=True, num_classes=1)
    learn = fastai.Learner(dls, model, loss_func=fastai.MSELossFlat())
    learn.fit_one_cycle(5, 4e-4, cbs=fastai.GradientClip())
    return predict_grades(learn, root)


def train_multilabel(root: Path) -> pd.DataFrame:
    """Stock fastai for label sets, with one threshold fitted on the validation rows and at least one label a row."""
    learn = fastai.vision_learner(create_photo_dls(root, multilabel=True), BACKBONE)
    learn.fine_tune(4, 1e-2)

    def apply_threshold(probabilities: Any, threshold: float) -> Any:
        return probabilities >= np.minimum(threshold, probabilities.max(1, keepdims=True))

    probabilities, targets = (tensor.numpy() for tensor in learn.get_preds())
    threshold = max(
        np.arange(0.1, 0.7, 0.05),
        key=lambda each: f1_score(targets, apply_threshold(probabilities, each), average="macro", zero_division=0),
    )
    sample, test_probabilities = predict_test_rows(learn, root)
    labels = [" ".join(np.array(learn.dls.vocab)[row]) for row in apply_threshold(test_probabilities, threshold)]
    return sample.assign(**{sample.columns[1]: labels})


def train_cells(root: Path, channels: Sequence[str]) -> pd.DataFrame:
    """Stock fastai for cells with one file per channel and one label each."""
    dls = create_channel_dls(root, channels, 64, 32, fastai.IndexSplitter([0]))  # All but one row train
    learn = fastai.vision_learner(dls, "resnet34.tv_in1k", n_in=len(channels), normalize=False)
    learn.fine_tune(10)
    sample = pd.read_csv(root / "sample_submission.csv", dtype=str)
    probabilities = learn.get_preds(dl=dls.test_dl([str(root / "test" / id) for id in sample.Id]))[0]
    return sample.assign(Target=np.array(dls.vocab)[probabilities.argmax(1)])


BASELINES: dict[str, Any] = {
    "aptos": partial(train_grades, flip_vert=True),
    "aptos-tuned": train_tuned_grades,
    "knee": partial(train_grades, flip_vert=False),
    "eyepacs": partial(train_grades, flip_vert=True),
    "leaves": partial(train_grades, flip_vert=True),
    "odir": train_multilabel,
    "hpa-fields": train_multilabel,
    "cell-lines": partial(train_cells, channels=["red", "yellow", "blue"]),
    "yeast": partial(train_cells, channels=["gfp", "rfp"]),
}

if __name__ == "__main__":
    fastai.set_seed(0)
    BASELINES[sys.argv[1]](Path(sys.argv[2])).to_csv(sys.argv[3], index=False)
