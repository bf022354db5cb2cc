"""Custom models, losses, optimisers, callbacks and transforms work in learners, runs and saved predictors."""

import json
import signal
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import timm
import torch
import torch.nn.functional as F
from execnb.shell import CaptureShell
from fastai.vision import all as fastai
from helpers import TINY, run_in_fork
from PIL import ImageOps
from sklearn.metrics import classification_report
from torch import nn
from torchvision.transforms import RandomHorizontalFlip

import proteinkappa as pk
from proteinkappa.training.custom_losses import WrappedGradeLoss

pytestmark = [pytest.mark.filterwarnings("ignore:FigureCanvasAgg")]


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


def create_model(channel_count=3, output_count=1, activation=nn.ReLU):
    layers = nn.Conv2d(channel_count, 8, 3, 2), nn.BatchNorm2d(8), activation(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(8, output_count))


class Invert(fastai.Transform):
    def encodes(self, image: fastai.PILImage):
        return ImageOps.invert(image)


class Square(fastai.Transform):
    def encodes(self, image: fastai.TensorImage):
        return image**2


def assert_saved_predictor_matches(learn, **code):
    expected, files = learn.get_preds()[0], learn.dls.valid.rows.sources
    path = pk.fit_predictor(learn, tta="none").save("model")
    np.testing.assert_allclose(pk.load_predictor(path, **code).predict(files).outputs, expected, atol=1e-4)
    return path


@pytest.mark.parametrize(
    ("output_count", "loss"),
    [
        (1, None),
        (1, F.mse_loss),
        (1, lambda outputs, grades: F.mse_loss(outputs.squeeze(1), grades.float())),
        (1, lambda outputs, grades: (outputs - grades[:, None]).square().mean()),
        (1, fastai.MSELossFlat()),
        (5, None),
        (5, fastai.LabelSmoothingCrossEntropy()),
    ],
)
def test_a_custom_ordinal_model_and_loss(eyes, output_count, loss):
    learn = pk.ordinal_learner(pk.ordinal_dls(eyes, size=32), create_model(3, output_count), loss_func=loss)
    if loss and output_count == 1:
        assert learn.loss_func(torch.tensor([[1.0], [5.0]]), torch.tensor([0, 3])) == 2.5
    learn.fine_tune(1)
    path = assert_saved_predictor_matches(learn, model_factory=partial(create_model, 3, output_count))
    with pytest.raises(pk.InputError, match="model_factory"):
        pk.load_predictor(path)
    with pytest.raises(pk.InputError, match="does not reproduce"):
        pk.load_predictor(path, model_factory=partial(create_model, 3, output_count, nn.GELU))


@pytest.mark.parametrize("opt_func", [fastai.ranger, torch.optim.Adagrad, partial(torch.optim.SGD, momentum=0.9)])
def test_a_custom_optimiser_resumes_exactly(cells, opt_func):
    def build_learner(dls):
        def interrupt(learn):
            if learn.epoch == interrupted_epoch:
                raise KeyboardInterrupt

        return pk.rgby_learner(dls, create_model(4, 6), opt_func=opt_func, cbs=fastai.Callback(before_epoch=interrupt))

    train = partial(pk.train, cells, learner_factory=build_learner, size=32, epochs=2, bs=8)
    interrupted_epoch = 1
    with pytest.raises(KeyboardInterrupt):
        train("resumed")
    interrupted_epoch = None
    assert (train("resumed", resume=True).path / "oof.csv").read_text() == (train("whole").path / "oof.csv").read_text()


@pytest.mark.parametrize("grade_count", range(2, 12))
def test_a_losses_form_is_recognised_on_any_scale(grade_count):
    losses = F.l1_loss, nn.HuberLoss(), F.cross_entropy, lambda logits, grades: F.nll_loss(logits, grades.long())
    heads = [WrappedGradeLoss(loss, grade_count, torch.device("cpu")).head for loss in losses]
    assert heads == ["regression", "regression", "softmax", "softmax"]


def replace_activation(model):
    model.body.act1 = nn.ReLU6()
    return model


def replace_head(model):
    model.head = nn.Sequential(nn.LazyLinear(4), nn.Tanh(), nn.Linear(4, 1), nn.Flatten(0))
    return model


def add_hook(model):
    model.head.register_forward_hook(lambda _, __, outputs: outputs + 1)
    return model


@pytest.mark.parametrize("edit", [replace_activation, replace_head, add_hook])
def test_an_edited_network_is_never_loaded_as_the_unedited_one(eyes, edit):
    learn = pk.ordinal_learner(pk.ordinal_dls(eyes, size=32), "test_resnet", pretrained=False)
    edit(learn.model)
    with pytest.raises(pk.InputError, match="an edited model"):
        pk.load_predictor(assert_saved_predictor_matches(learn, model_factory=edit))


@pytest.mark.parametrize(
    "transforms",
    [{"item_tfms": Invert()}, {"item_tfms": fastai.RandomResizedCrop(24)}, {"batch_tfms": [Square()]}],
    ids=["pillow", "fastai", "batch"],
)
def test_validation_transforms_are_applied_and_required_on_loading(eyes, transforms):
    plain, dls = (pk.ordinal_dls(eyes, size=32, **options) for options in ({}, transforms))
    assert not torch.equal(dls.valid.one_batch()[0], plain.valid.one_batch()[0])
    path = assert_saved_predictor_matches(pk.ordinal_learner(dls, "test_resnet", pretrained=False), **transforms)
    with pytest.raises(pk.InputError, match="pass them to `load_predictor`"):
        pk.load_predictor(path)
    with pytest.raises(pk.InputError, match="does not reproduce"):
        pk.load_predictor(path, batch_tfms=[])


def test_fastais_usual_transforms_need_no_code_and_normalise_once(eyes):
    batch_tfms = [
        fastai.IntToFloatTensor(),
        *fastai.aug_transforms(),
        fastai.Normalize.from_stats(*fastai.imagenet_stats),
    ]
    dls = pk.ordinal_dls(eyes, item_tfms=fastai.Resize(32), batch_tfms=batch_tfms)
    expected = pk.ordinal_dls(eyes, size=32, normalise=fastai.imagenet_stats).valid.one_batch()[0]
    np.testing.assert_allclose(dls.valid.one_batch()[0].numpy(), expected.numpy(), atol=1e-3)
    assert_saved_predictor_matches(pk.ordinal_learner(dls, "test_resnet", pretrained=False))


@pytest.mark.parametrize(
    ("build_learner", "message"),
    [
        (lambda dls: create_model(), "must return a fastai Learner"),
        (lambda dls: pk.ordinal_learner(dls, create_model(3, 4)), "one score or 5 logits"),
        (lambda dls: pk.ordinal_learner(dls, create_model(), pool="gem"), "no effect on a custom model"),
        (lambda dls: pk.ordinal_learner(dls, create_model(), loss_func=nn.CrossEntropyLoss()), "one score per row"),
        (lambda dls: pk.ordinal_learner(dls, create_model(), metrics=[fastai.CohenKappa()]), "pk.QuadraticKappa"),
        (lambda dls: pk.ordinal_learner(fastai.DataLoaders(dls.valid, dls.train), create_model()), "fold's split"),
        (
            lambda dls: pk.ordinal_learner(
                dls, create_model(), cbs=fastai.before_batch_cb(lambda _, xb, yb: ((9 * xb[0],), yb))
            ),
            "callback",
        ),
    ],
)
def test_an_unusable_learner_is_refused_before_training(eyes, tmp_path, build_learner, message):
    with pytest.raises(pk.InputError, match=message):
        pk.train(eyes, "run", learner_factory=build_learner, size=32)
    assert not list(tmp_path.rglob("checkpoint.pt"))


def test_a_plain_vision_learner_cross_validates_and_refits(eyes):
    def build_learner(dls):
        return fastai.vision_learner(dls, "test_resnet", pretrained=False, metrics=fastai.accuracy, lin_ftrs=[8])

    run = pk.cross_validate(eyes, "run", 2, learner_factory=build_learner, size=32, epochs=1, refit=True)
    (member,) = run.predictor.members
    assert (len(member.provenance.digests), len(pd.read_csv("run/oof.csv"))) == (96, 96)
    assert "accuracy" in run.summary["history"][0][0]
    np.testing.assert_allclose(run.predictor.predict(eyes).scores, pd.read_csv("run/test-scores.csv").score, atol=1e-5)
    assert pk.plot_activation(run.predictor, eyes / "test_images/te00000.png").axes[1].images[1].get_array().max() == 1


def test_a_model_shared_between_folds_starts_from_its_initial_weights(eyes, tmp_path):
    model, initial_weights = create_model(), []

    def build_learner(dls, **options):
        record = fastai.Callback(before_train=lambda _: initial_weights.append(model[-1].weight.clone()))
        learn = pk.ordinal_learner(
            dls, model, splitter=lambda model: [fastai.params(model[:-1]), fastai.params(model[-1])], **options
        )
        learn.freeze()
        check = fastai.Callback(after_step=lambda _: np.testing.assert_equal(model[0].weight.requires_grad, False))
        return learn.add_cbs([record, check, fastai.SaveModelCallback()])

    train = partial(pk.cross_validate, eyes, "run", 2, size=32, epochs=1, refit=True, resume=True)
    run = train(learner_factory=partial(build_learner))
    assert [torch.equal(weight, initial_weights[0]) for weight in initial_weights] == [True] * 3
    assert not (tmp_path / "models").exists()
    assert "epoch was selected" in repr(run)
    with pytest.raises(pk.InputError, match="learner"):
        train(learner_factory=partial(build_learner, loss_func="mse"))


@pytest.mark.parametrize("option", ["item_tfms", "batch_tfms"])
def test_unannotated_transforms_leave_the_targets_unchanged(cells, option):
    plain = pk.rgby_dls(cells, size=32)
    dls = pk.rgby_dls(cells, size=32, **{option: [RandomHorizontalFlip(1), lambda values: 1 - values]})
    (images, targets), (plain_images, plain_targets) = dls.valid.one_batch(), plain.valid.one_batch()
    np.testing.assert_allclose(images.numpy(), -plain_images.flip(3).numpy(), atol=1e-3)
    assert torch.equal(targets, plain_targets)
    assert plain.test_dl(pd.read_csv(cells / "train.csv")).n == 64


def test_refit_keeps_the_out_of_fold_score_and_rule(eyes):
    folds, refit = (
        pk.cross_validate(eyes, str(flag), 2, epochs=2, keep_best=True, refit=flag, **TINY) for flag in (False, True)
    )
    assert (refit.score, refit.summary["rule"]) == (folds.score, folds.summary["rule"])
    assert [len(run.predictor.members) for run in (folds, refit)] == [2, 1]


def test_weights_that_trained_on_validation_rows_are_refused(eyes, eyes_run):
    with pytest.raises(pk.InputError, match="valid_ids"):
        pk.ordinal_learner(pk.ordinal_dls(eyes, size=32, seed=7), "test_resnet", weights=eyes_run.path)


def test_the_classification_report_of_label_sets_is_scikit_learns(cells, capsys):
    learn = pk.rgby_learner(pk.rgby_dls(cells, size=32, valid_share=0.4), create_model(4, 6))
    _, targets, decisions = learn.get_preds(with_decoded=True)
    interpretation = fastai.ClassificationInterpretation.from_learner(learn)
    interpretation.print_classification_report()
    expected = classification_report(targets.numpy(), decisions.numpy(), target_names=learn.dls.vocab, zero_division=0)
    assert expected in capsys.readouterr().out
    with pytest.raises(pk.InputError, match="one class per row"):
        interpretation.most_confused()


def test_a_transform_may_return_a_numpy_array(eyes):
    plain, dls = (pk.ordinal_dls(eyes, size=32, item_tfms=each) for each in (None, lambda x: x.numpy()[..., ::-1]))
    np.testing.assert_allclose(dls.valid.one_batch()[0].numpy(), plain.valid.one_batch()[0].flip(3).numpy(), atol=1e-4)
    with pytest.raises(pk.InputError, match="channels first"):
        pk.ordinal_dls(eyes, size=32, item_tfms=lambda image: image.numpy().transpose(1, 2, 0)).one_batch()


def test_worst_errors_are_plotted_from_a_run(eyes_run):
    oof = pd.read_csv(eyes_run.path / "oof.csv", index_col=0)
    expected = (oof.score - oof.diagnosis).abs().nlargest(2).index.tolist()
    for run in (eyes_run, str(eyes_run.path)):
        assert [axis.get_title().split()[0] for axis in pk.plot_worst_errors(run, 2).axes] == expected


@pytest.mark.parametrize("arch", [fastai.resnet18, partial(fastai.densenet121), timm.models.resnet10t])
def test_a_fastai_callable_names_its_backbone(eyes, arch):
    learn = pk.ordinal_learner(pk.ordinal_dls(eyes, size=32), arch, pretrained=False)
    assert learn.model.spec.arch.partition(".")[0] == getattr(arch, "func", arch).__name__


def test_a_backbone_that_timm_lacks_gets_fastais_head(cells):
    learn = pk.rgby_learner(pk.rgby_dls(cells, size=32), fastai.xresnet18, pretrained=False)
    assert pk.fit_predictor(learn).predict(cells).scores.shape == (7, 6)


def test_a_transform_for_pillow_images_may_return_a_numpy_array(eyes):
    def invert(image: fastai.PILImage):
        return 255 - np.array(image)

    actual, expected = (
        pk.ordinal_dls(eyes, size=32, item_tfms=each).valid.one_batch()[0] for each in (invert, Invert())
    )
    assert torch.equal(actual, expected)


def test_fastai_habits(eyes):
    learn = pk.ordinal_learner(pk.ordinal_dls(eyes, size=32), "test_resnet", pretrained=False)
    interpretation = fastai.Interpretation.from_learner(learn)
    interpretation.show_results([0, 1])
    assert len(plt.gcf().axes) == 2
    interpretation.plot_top_losses(2)
    assert plt.gcf().get_suptitle().endswith("Score")
    sample, labelled = pd.read_csv(eyes / "sample_submission.csv"), pd.read_csv(eyes / "train.csv").tail(9)
    expected = pk.fit_predictor(learn, tta="none").predict(eyes).scores
    np.testing.assert_allclose(learn.get_preds(dl=learn.dls.test_dl(sample))[0], expected, atol=1e-5)
    assert len(learn.get_preds(dl=learn.dls.test_dl(labelled))[0]) == 9
    assert learn.get_preds(dl=learn.dls.test_dl(labelled, with_labels=True))[1].tolist() == labelled.diagnosis.tolist()
    softmax = pk.ordinal_learner(
        learn.dls, "test_resnet", pretrained=False, head="softmax", metrics=[fastai.accuracy, fastai.CohenKappa()]
    )
    assert len(softmax.validate()) == 3


NOTEBOOK_DEFINITIONS = """
import os, signal, sys, time, pathlib, torch, proteinkappa as pk
from fastai.vision.all import Callback, TensorImage, Transform

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.linear = torch.nn.Conv2d(3, 8, 3, 2), torch.nn.Linear(8, 1)
    def forward(self, images):
        return self.linear(self.convolution(images).relu().mean((2, 3)))

class Square(Transform):
    def encodes(self, image: TensorImage):
        return image**2

def kill_parent(learn):
    if os.environ.get("KILL") and learn.epoch == 1 and learn.n_epoch == 2:
        os.kill(int(os.environ["KILL"]), signal.SIGKILL)
        time.sleep(60)

def build_learner(dls):
    loss = lambda scores, grades: (scores - grades).abs().mean()
    return pk.ordinal_learner(dls, Net(), loss_func=loss, cbs=Callback(before_epoch=kill_parent))

options = dict(learner_factory=build_learner, batch_tfms=Square(), size=32, epochs=2, resume=True)
"""


def run_notebook_cell(code):
    """Run `code` in a new IPython shell, where classes belong to no importable module."""
    shell = CaptureShell()
    shell.run(NOTEBOOK_DEFINITIONS + code)
    if shell.exc:
        raise shell.exc


def test_notebook_definitions_survive_two_devices_a_kill_and_a_new_process(eyes, tmp_path):
    two_devices = f"pk.cross_validate({str(eyes)!r}, 'run', 2, devices=['cpu', 'cpu'], **options)\n"
    assert run_in_fork(run_notebook_cell, "os.environ['KILL'] = str(os.getpid())\n" + two_devices) == -signal.SIGKILL
    assert list(tmp_path.rglob("checkpoint.pt"))
    resume = f"for name in ('run', 'whole'): pk.cross_validate({str(eyes)!r}, name, 2, **options)"
    assert run_in_fork(run_notebook_cell, resume) == 0
    assert (tmp_path / "run/oof.csv").read_text() == (tmp_path / "whole/oof.csv").read_text()

    namespace = {}
    exec(NOTEBOOK_DEFINITIONS, namespace)
    predictor = pk.load_predictor("run", model_factory=namespace["Net"], batch_tfms=namespace["Square"]())
    np.testing.assert_allclose(predictor.predict(eyes).scores, pd.read_csv("run/test-scores.csv").score, atol=1e-5)
    assert json.loads((tmp_path / "run/summary.json").read_text())["settings"]["learner_factory"] == "build_learner"
