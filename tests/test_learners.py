"""The learners are ordinary fastai learners, whatever the loss, head, body or block."""

import multiprocessing
import signal
from pathlib import Path

import cv2
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import timm
import torch
from fastai.vision import all as fastai
from helpers import run_in_fork
from optimiser_contract import check_optimiser_contract
from safetensors.torch import save_file
from torch import nn

import proteinkappa as pk
from proteinkappa.models.network import ModelSpec, Network, split_network_parameters

pytestmark = pytest.mark.filterwarnings("ignore:load_learner")


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fastai.set_seed(0)
    yield
    plt.close("all")


def create_cell_learner(cells, **options):
    return pk.rgby_learner(pk.rgby_dls(cells, size=32, bs=16), "test_resnet", pretrained=False, **options)


def create_eye_learner(eyes, **options):
    return pk.ordinal_learner(pk.ordinal_dls(eyes, size=32), "test_resnet", pretrained=False, **options)


def check_interface(learn):
    """Train with MixUp, and see that every way to a decision agrees."""
    learn.fit_one_cycle(1, cbs=fastai.MixUp())
    assert np.isfinite(learn.recorder.values[-1]).all()
    scores, _, decided, losses = learn.get_preds(with_decoded=True, with_loss=True)
    assert losses.shape == (len(scores),)
    files = learn.dls.valid.rows.sources
    np.testing.assert_allclose(learn.get_preds(dl=learn.dls.test_dl(files))[0], scores, atol=1e-4)
    _, one_decided, one_score = learn.predict(files[1])
    np.testing.assert_allclose(one_score, scores[1], atol=1e-4)
    np.testing.assert_array_equal(one_decided, decided[1])
    np.testing.assert_allclose(pk.fit_predictor(learn, tta="none").predict(files).outputs, scores, atol=1e-4)
    learn.show_results(max_n=2)
    fastai.Interpretation.from_learner(learn).plot_top_losses(2)


@pytest.mark.parametrize(
    "loss",
    ["focal", "bce", "asymmetric", "lovasz", "focal_lovasz", nn.BCEWithLogitsLoss(), fastai.BCEWithLogitsLossFlat()],
    ids=str,
)
def test_multilabel_losses(cells, loss):
    check_interface(create_cell_learner(cells, loss_func=loss))


@pytest.mark.parametrize(
    ("loss", "head"),
    [
        (None, None),
        ("mse", "bounded"),
        (None, "cumulative"),
        (pk.KappaLoss(5), None),
        ("kappa", "regression"),
        ("cross_entropy_kappa", None),
        (nn.MSELoss(), None),
        (nn.CrossEntropyLoss(), None),
    ],
    ids=str,
)
def test_ordinal_losses_and_heads(eyes, loss, head):
    check_interface(create_eye_learner(eyes, loss_func=loss, head=head))


def check_exported_learner(directory, item, expected):
    np.testing.assert_allclose(fastai.load_learner(directory / "export.pkl").predict(item)[2], expected, atol=1e-4)


@pytest.mark.parametrize("job", ["cells", "eyes"])
def test_lr_find_fine_tune_and_export(request, job):
    data = request.getfixturevalue(job)
    learn = (create_cell_learner if job == "cells" else create_eye_learner)(data, pool="gem", average=0.9)
    assert isinstance(learn, fastai.Learner)
    assert 1e-7 < learn.lr_find(num_it=30).valley < 10
    learn.fine_tune(1)
    assert max(learn.recorder.lrs) <= learn.lr[-1]
    learn.fine_tune(
        1,
        1e-3,
        cbs=[fastai.SaveModelCallback(learn.metrics[0].name), fastai.EarlyStoppingCallback(learn.metrics[0].name)],
    )
    assert learn.tta(n=1)[0].isfinite().sum() == learn.get_preds()[0].numel()
    item = data / ("test/te00000" if job == "cells" else "test_images/te00000.png")
    learn.export()
    assert run_in_fork(check_exported_learner, Path.cwd(), item, learn.predict(item)[2].tolist()) == 0


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_half_precision_trains_and_is_never_doubled(eyes, precision):
    learn = create_eye_learner(eyes, precision=precision)
    before = learn.model.head[-2].weight.clone()
    dtypes = set()
    learn.model.body.conv1.register_forward_hook(lambda _, __, outputs: dtypes.add(outputs.dtype))
    learn.fit(4)
    assert {"fp16": torch.float16, "bf16": torch.bfloat16}[precision] in dtypes
    assert learn.model.head[-2].weight.isfinite().all()
    assert not torch.equal(before, learn.model.head[-2].weight)
    assert not any(isinstance(cb, fastai.MixedPrecision) for cb in learn.to_fp16().cbs)
    assert (learn.training_step.precision, learn.to_fp32().training_step.precision) == ("fp16", "fp32")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("n_rows", [1, 4])
@pytest.mark.parametrize("predicted_grade", [0, 2])
def test_kappa_loss_is_finite_on_one_grade(dtype, n_rows, predicted_grade):
    logits = (50 * torch.eye(5)[[predicted_grade] * n_rows]).to(dtype).requires_grad_()
    loss = pk.KappaLoss(5)(logits, torch.full((n_rows,), 2))
    loss.backward()
    assert loss.isfinite()
    assert logits.grad.isfinite().all()


def test_kappa_loss_equals_the_soft_confusion_matrix():
    logits, soft = torch.randn(9, 5), torch.randn(9, 5).softmax(1)
    observed, weights = soft.T @ logits.softmax(1), (torch.arange(5)[:, None] - torch.arange(5)) ** 2 / 16
    kappa = 1 - (weights * observed).sum() / (weights * observed.sum(1).outer(observed.sum(0)) / 9).sum()
    torch.testing.assert_close(pk.KappaLoss(5)(logits, soft), -nn.functional.logsigmoid(2 * kappa))


@pytest.mark.parametrize(
    "arch",
    ["resnet18", "densenet121", "efficientnet_b0", "convnext_atto", "vit_tiny_patch16_224", "mobilenetv3_small_050"],
)
def test_backbones_keep_their_weights_at_any_channel_count(arch, tmp_path):
    source = timm.create_model(arch).state_dict()
    save_file(source, tmp_path / "weights.safetensors")
    for n_channels, pool in [(1, "gem"), (2, "avg"), (3, "body"), (4, "avgmax"), (5, "body")]:
        model = Network(ModelSpec(arch, n_channels, 48, 3, "sigmoid", pool), tmp_path / "weights.safetensors")
        altered = [name for name, tensor in model.body.state_dict().items() if not torch.equal(tensor, source[name])]
        assert len(altered) == (n_channels != 3)
        groups = split_network_parameters(model)
        assert all(groups)
        assert sum(map(len, groups)) == len(list(model.parameters()))
        images = torch.randn(2, n_channels, 48, 48, requires_grad=True)
        model(images)[0, 0].backward()
        assert images.grad[:, -1].abs().sum() > 0


def test_missing_or_mismatched_weights_raise(eyes, tmp_path, monkeypatch):
    def fail_download(*_):
        raise ConnectionError

    dls = pk.ordinal_dls(eyes, size=32)
    monkeypatch.setattr("proteinkappa.models.backbones.hf_hub_download", fail_download)
    monkeypatch.setattr("proteinkappa.models.backbones.try_to_load_from_cache", lambda *_: None)
    with pytest.raises(pk.InputError, match="proteinkappa offline"):
        pk.ordinal_learner(dls, "resnet18")
    torch.save({"other.weight": torch.zeros(1)}, tmp_path / "other.pth")
    with pytest.raises(pk.InputError, match="do not fit resnet18"):
        pk.ordinal_learner(dls, "resnet18", weights=tmp_path / "other.pth")


def test_training_continues_at_a_higher_resolution(eyes, eyes_run):
    learn, larger = create_eye_learner(eyes), pk.ordinal_dls(eyes, size=48, valid_ids=eyes_run.path / "oof.csv")
    learn.fit_one_cycle(1)
    for weights, model in [(learn.save("small"), learn.model), (eyes_run.path, eyes_run.predictor.members[0].model)]:
        torch.testing.assert_close(
            pk.ordinal_learner(larger, "test_resnet", weights=weights).model.state_dict(), model.state_dict()
        )


def test_three_means_for_four_channels(cells):
    with pytest.raises(pk.InputError, match="needs 4 means"):
        pk.rgby_dls(cells, size=32, normalise=fastai.imagenet_stats)


@pytest.mark.parametrize(("n_rows", "bs"), [(3, 64), (9, 64), (18, 4), (17, 16)])
def test_few_rows_still_take_steps(cells, n_rows, bs, caplog):
    frame = pd.read_csv(cells / "train.csv").head(n_rows)
    dls = pk.rgby_datablock(32, images=cells / "train", valid_ids=["tr00000"]).dataloaders(
        frame, bs=bs, drop_last=n_rows != 18
    )
    learn = pk.rgby_learner(dls, "test_resnet", pretrained=False, hidden=8)
    learn.fit_one_cycle(1)
    assert len(learn.recorder.lrs) == len(dls.train) > 0
    assert np.isfinite(pk.fit_predictor(learn).rule.values).all()
    assert "Rare classes" in caplog.text


def test_oversampled_rows_are_predicted_once(cells):
    frame = pd.read_csv(cells / "train.csv").head(15)
    dls = pk.rgby_dls(
        frame,
        size=32,
        bs=4,
        images=cells / "train",
        valid_ids=frame.Id[13:].tolist(),
        oversample={"nucleus": 4},
        augment=False,
    )
    learn = pk.rgby_learner(dls, "test_resnet", pretrained=False)
    assert len(dls.train) == (13 + 3 * frame.Target[:13].str.contains("nucleus").sum()) // 4
    (first, targets), (second, _) = learn.get_preds(0), learn.get_preds(dl=dls.train)
    torch.testing.assert_close(first, second)
    assert [set(np.array(dls.vocab)[row.bool().numpy()]) for row in targets] == [
        set(cell.split()) for cell in frame.Target[:13]
    ]


def test_balanced_sampling_draws_grades_equally(eyes):
    dl = pk.ordinal_dls(eyes, size=32, sampling="balanced").train
    drawn = np.concatenate([dl.rows.targets[dl.get_idxs()] for _ in range(60)])
    np.testing.assert_allclose(np.bincount(drawn) / len(drawn), 0.2, atol=0.03)


class Halve(fastai.Transform):
    def encodes(self, image: fastai.TensorImage):
        return image.sqrt() / 2


@pytest.mark.parametrize("as_list", [False, True])
def test_blocks_in_a_users_datablock(cells, as_list):
    def get_x(row):
        return (
            [cells / f"train/{row.Id}_{name}.png" for name in ("green", "blue")]
            if as_list
            else cells / "train" / row.Id
        )

    def create_learner(**transforms):
        block = fastai.DataBlock(
            (pk.RGBYBlock, fastai.MultiCategoryBlock),
            get_x=get_x,
            get_y=fastai.ColReader("Target", label_delim=" "),
            **transforms,
        )
        return pk.rgby_learner(
            block.dataloaders(pd.read_csv(cells / "train.csv"), bs=16), "test_resnet", pretrained=False
        )

    learn = create_learner(item_tfms=fastai.Resize(32), batch_tfms=fastai.aug_transforms())
    assert learn.dls.one_batch()[0].shape == (16, 2 if as_list else 4, 32, 32)
    check_interface(learn)
    assert len(pk.fit_predictor(learn).predict(cells)) == 7
    learn = create_learner(item_tfms=[fastai.Resize(32), Halve()])
    learn.fit(1)
    files = learn.dls.valid.rows.sources
    np.testing.assert_allclose(
        pk.fit_predictor(learn, tta="none").predict(files).outputs, learn.get_preds()[0], atol=1e-4
    )


def test_interrupted_stages_restore_the_learner(eyes):
    def interrupt(_):
        raise KeyboardInterrupt

    learn = pk.ordinal_learner(pk.ordinal_dls(eyes, size=64), "test_resnet", pretrained=False)
    loss, stage = learn.loss_func, pk.Stage(4, frozen=True, loss="kappa", start_size=0.5)
    with pytest.raises(KeyboardInterrupt):
        pk.fit_stages(learn, [stage], cbs=[fastai.Callback(after_step=interrupt)])
    assert learn.loss_func is loss
    assert learn.dls.one_batch()[0].shape[-1] == 64
    assert all(parameter.requires_grad for parameter in learn.model.parameters())


def test_grade_block_beside_fastais_image_block(eyes):
    get_x = fastai.ColReader("id_code", pref=eyes / "train_images", suff=".png")
    block = fastai.DataBlock(
        (fastai.ImageBlock, pk.GradeBlock),
        get_x=get_x,
        get_y=fastai.ColReader("diagnosis"),
        item_tfms=fastai.Resize(32),
    )
    learn = pk.ordinal_learner(
        block.dataloaders(pd.read_csv(eyes / "train.csv"), bs=16, num_workers=0), "test_resnet", pretrained=False
    )
    learn.fit_one_cycle(1)
    learn.show_results(max_n=2)
    assert learn.predict(eyes / "test_images/te00000.png")[0] in list("01234")
    assert learn.dls.one_batch()[0].min() < 0


def iterate_with_workers(data, method):
    signal.alarm(120)
    multiprocessing.set_start_method(method, force=True)
    cv2.setNumThreads(2)
    cv2.resize(np.zeros((2000, 2000, 3), np.uint8), (333, 333), interpolation=cv2.INTER_AREA)
    options = {"cache": "none", "duplicates": False, "valid_ids": [f"tr{row:05}" for row in range(10)]}
    dls = pk.ordinal_datablock(400, **options).dataloaders(data, bs=4, num_workers=2)
    assert sum(len(grades) for _, grades in dls.valid) == 10


@pytest.mark.parametrize("method", sorted({"fork", "forkserver"} & set(multiprocessing.get_all_start_methods())))
def test_workers_do_not_hang_after_opencv(eyes, method):
    assert run_in_fork(iterate_with_workers, eyes, method) == 0


def test_optimiser_contract():
    check_optimiser_contract()
