"""Evaluations, comparisons and blends give the values that scikit-learn does, on the rows that they name."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, TINY, snapshot
from PIL import Image
from sklearn import metrics

import proteinkappa as pk

RUNS = ROOT / "tests/fixtures/format-1/runs"


def compute_kappa(actual, predicted):
    return metrics.cohen_kappa_score(actual, predicted, weights="quadratic", labels=range(5))


@pytest.fixture(scope="module")
def other_site(tmp_path_factory):
    return pk.make_graded(tmp_path_factory.mktemp("other"), 60, 1, size=32, seed=5)


def test_evaluate_agrees_with_scikit_learn_and_writes_its_tables(other_site, tmp_path, cli):
    status, output, _ = cli("evaluate", RUNS / "first", other_site, "--json", "--out", tmp_path)
    result, samples = json.loads(output), pk.load_samples(other_site)
    frame, actual = pk.load_predictor(RUNS / "first").predict(samples.files).to_frame(), samples.targets
    assert (status, result["rows"]) == (0, 60)
    assert result["score"]["value"] == pytest.approx(compute_kappa(actual, frame.predicted))
    assert result["within_one_accuracy"]["value"] == pytest.approx((abs(frame.predicted - actual) <= 1).mean())
    assert result["confusion_matrix"] == metrics.confusion_matrix(actual, frame.predicted).tolist()
    assert "could not be left out" in result["notes"][0]
    written = pd.read_csv(tmp_path / "metrics-by-boundary.csv")
    for grade, boundary in enumerate(result["boundaries"], 1):
        expected = {
            "auc": metrics.roc_auc_score(actual >= grade, frame.score),
            "sensitivity": metrics.recall_score(actual >= grade, frame.predicted >= grade),
            "specificity": metrics.recall_score(actual < grade, frame.predicted < grade),
        }
        for name, value in expected.items():
            assert boundary[name]["low"] <= boundary[name]["value"] <= boundary[name]["high"]
            assert [boundary[name]["value"], written[name][grade - 1]] == pytest.approx([value, value])
    assert Image.open(tmp_path / "confusion-matrix.png").width == pytest.approx(3.5 * 300, abs=2)

    (tmp_path / "evaluation.json").write_text("{}")
    before = snapshot(tmp_path)
    assert cli("evaluate", RUNS / "first", other_site, "--out", tmp_path)[0] == 1
    assert snapshot(tmp_path) == before


def test_data_that_lacks_grades_stays_on_the_predictors_scale(other_site):
    table = pd.read_csv(other_site / "train.csv").query("diagnosis >= 2").rename(columns={"diagnosis": "reader_2"})
    evaluation = pk.evaluate_predictor(RUNS / "first", other_site, table=table, label_column="reader_2")
    assert evaluation.targets.tolist() == table.reader_2.tolist()
    assert evaluation.confusion_matrix.sum(axis=1).tolist() == np.bincount(table.reader_2).tolist()


def test_training_images_are_left_out_under_any_name(eyes, eyes_run, other_site, tmp_path):
    data, table = shutil.copytree(other_site, tmp_path / "mixed"), pd.read_csv(other_site / "train.csv")
    validated = pd.read_csv(eyes_run.path / "oof.csv").id_code.tolist()
    trained = [id for id in pd.read_csv(eyes / "train.csv").id_code if id not in validated]
    for source, target in zip([*trained[:4], validated[0]], table.id_code[10:], strict=False):
        shutil.copy(eyes / f"train_images/{source}.png", data / f"train_images/{target}.png")
    (data / f"train_images/{table.id_code[0]}.png").write_bytes(b"")

    evaluation = pk.evaluate_predictor(eyes_run.path / "predictor", data, skip_unreadable=True)
    assert evaluation.excluded_ids == table.id_code[10:14].tolist()
    assert evaluation.ids == table.id_code.drop([0, 10, 11, 12, 13]).tolist()
    assert all(part in repr(evaluation) for part in ["trained on 4 of the 60", "fitted on 1 of", "1 of 56 images"])


def test_multilabel_tables_agree_with_scikit_learn(cells_run, tmp_path):
    data = pk.make_rgby(tmp_path, 50, 1, size=32, seed=3)
    evaluation, samples = (
        pk.evaluate_predictor(cells_run, data),
        pk.load_samples(data, classes=cells_run.predictor.labels.names),
    )
    predictions = cells_run.predictor.predict(samples.files)
    expected = metrics.precision_recall_fscore_support(samples.targets, predictions.decisions, zero_division=0)
    np.testing.assert_allclose(evaluation.classes[["precision", "recall", "f1", "positive_count"]].T, expected)
    assert evaluation.score.value == pytest.approx(expected[2].mean())
    np.testing.assert_allclose(evaluation.probabilities, predictions.probabilities, atol=1e-5)


def test_compare_is_paired_on_the_common_rows(cli):
    first, second = pk.Run(RUNS / "first"), pk.Run(RUNS / "second")
    difference, reverse = pk.compare_runs(first, second), pk.compare_runs(str(second.path), first.path)
    assert difference.value == pytest.approx(first.score.value - second.score.value) == -reverse.value
    assert difference.low < difference.value < difference.high
    assert vars(pk.compare_runs(first, first)) == {"value": 0, "low": 0, "high": 0}
    output = cli("compare", first.path, second.path)[1]
    assert f"first minus second: {difference} on 37 common rows" in output
    assert ("softmax" in output, "test_efficientnet" in output) == (True, False)
    assert json.loads(cli("compare", first.path, second.path, "--json")[1])["differences"][0]["low"] == difference.low


def test_format_1_runs_predict_and_blend_as_they_did(tmp_path):
    """The fixtures were written by release 0.1.0, and expected-blend.json by its `blend`."""
    for name in ("first", "second"):
        frame = pk.Run(RUNS / name).predictor.predict(RUNS / "test_images").to_frame().set_index("id_code")
        expected = pd.read_csv(RUNS / name / "test-scores.csv").set_index("id_code").score
        np.testing.assert_allclose(frame.score[expected.index], expected, atol=1e-4)
    blend, expected = (
        pk.blend([RUNS / "first", RUNS / "second"], tmp_path),
        json.loads((RUNS / "expected-blend.json").read_text()),
    )
    assert blend.score.value == pytest.approx(expected["score"])
    assert blend.summary["rule"]["values"] == pytest.approx(expected["cut_points"])
    predictions = blend.predictor.predict(RUNS / "test_images")
    frame, submission = predictions.to_frame().set_index("id_code"), pd.read_csv(tmp_path / "submission.csv")
    assert frame.predicted[submission.id_code].tolist() == submission.diagnosis.tolist()
    np.testing.assert_allclose(
        frame.score[submission.id_code], pd.read_csv(tmp_path / "test-scores.csv").score, atol=1e-4
    )
    np.testing.assert_allclose(predictions.probabilities.sum(1), 1)


@pytest.mark.report
def test_a_format_1_holdout_blends_with_new_folds_and_names_the_rows(tmp_path):
    data, old = pk.make_graded(tmp_path / "eyes", 120, 3, size=32), pd.read_csv(RUNS / "first/oof.csv", index_col=0)
    table = pd.read_csv(data / "train.csv", index_col=0)
    table.loc[old.index, "diagnosis"] = old.diagnosis
    new = pk.cross_validate(data, tmp_path / "new", 2, table=table, epochs=1, **TINY)
    blend = pk.blend([new, RUNS / "first"], tmp_path / "blend", weights=[1, 3])
    assert "only the 37 validation rows that its runs share: new has 120, first has 37" in repr(blend)
    scores = [pd.read_csv(run.path / "oof.csv", index_col=0).score[old.index] for run in (new, blend)]
    np.testing.assert_allclose(scores[1], (scores[0] + 3 * old.score) / 4, atol=1e-6)
    assert len(blend.predictor.predict(data)) == len(pd.read_csv(blend.path / "submission.csv")) == 3
    with pytest.raises(pk.InputError, match="trained on all 120"):
        pk.evaluate_predictor(new, data)
