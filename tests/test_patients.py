"""Groups in scores: one row per patient, subgroups, and the group context."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import TINY
from sklearn import metrics

import proteinkappa as pk
from proteinkappa.evaluation.out_of_fold import OutOfFoldPredictions, fit_and_score_rule
from proteinkappa.inference.group_context import find_groups, get_id_form
from proteinkappa.samples.labels import Grades, MultiLabels
from proteinkappa.samples.unlabelled import Unlabelled


def compute_kappa(actual, predicted):
    return metrics.cohen_kappa_score(actual, predicted, weights="quadratic", labels=range(5))


def create_paired_eyes(directory, seed):
    """Both eyes of a patient have one grade, which half of the labels of single images contradict."""
    data = pk.make_graded(directory, 200, 20, size=32, seed=seed)
    table, rng = pd.read_csv(data / "train.csv").sort_values("diagnosis"), np.random.default_rng(seed)
    order = np.argsort(np.arange(200) + rng.normal(0, 40, 200))
    table = table.assign(id_code=table.id_code.to_numpy()[order], patient=[f"p{seed}-{row // 4}" for row in range(200)])
    table.assign(site=np.array(["north", "south"])[np.arange(200) // 4 % 2]).to_csv(data / "train.csv", index=False)
    pd.read_csv(data / "sample_submission.csv")[["id_code"]].assign(patient=np.arange(20) // 4).to_csv(
        data / "test.csv", index=False
    )
    return data


@pytest.fixture(scope="module")
def paired(tmp_path_factory):
    return create_paired_eyes(tmp_path_factory.mktemp("paired"), 1)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return create_paired_eyes(tmp_path_factory.mktemp("site"), 2)


@pytest.fixture(scope="module")
def context_run(paired, tmp_path_factory):
    return pk.train(paired, tmp_path_factory.mktemp("run"), folds=2, epochs=8, bs=16, group_context=True, **TINY)


def test_per_group_and_by_match_scikit_learn(eyes_run, site, tmp_path):
    rows = pd.read_csv(site / "train.csv").assign(predicted=pk.evaluate_predictor(eyes_run, site).decisions)
    patients = rows.groupby("patient").max()
    evaluation = pk.evaluate_predictor(eyes_run, site, per_group=True, by="site", out=tmp_path)
    assert evaluation.ids == list(patients.index)
    assert evaluation.score.value == pytest.approx(compute_kappa(patients.diagnosis, patients.predicted))
    for table, subgroups in [
        (patients, evaluation.subgroups),
        (rows, pk.evaluate_predictor(eyes_run, site, by="site").subgroups),
    ]:
        expected = {name: compute_kappa(part.diagnosis, part.predicted) for name, part in table.groupby("site")}
        assert subgroups.value.to_dict() == pytest.approx(expected)
        assert (subgroups.low < subgroups.high).all()
    assert pd.read_csv(tmp_path / "metrics-by-subgroup.csv").rows.tolist() == [25, 25]


def test_per_group_takes_the_union_of_labels(cells_run, tmp_path):
    data, groups = pk.make_rgby(tmp_path, 40, 1, size=32, seed=3), np.arange(40) // 2
    rows = pk.evaluate_predictor(cells_run, data, group=groups)
    targets, decisions = (pd.DataFrame(each).groupby(groups).any() for each in (rows.targets, rows.decisions))
    expected = metrics.f1_score(targets, decisions, average="macro", zero_division=0)
    assert pk.evaluate_predictor(cells_run, data, group=groups, per_group=True).score.value == pytest.approx(expected)


def test_validation_rows_have_subgroups_from_a_table(context_run, paired, cli):
    status, out, _ = cli(
        "evaluate", context_run.path, "--by", "site", "--table", paired / "train.csv", "--per-group", "--json"
    )
    assert status == 0 and [(each["name"], each["rows"]) for each in json.loads(out)["subgroups"]] == [
        ("north", 25),
        ("south", 25),
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"per_group": True}, "needs groups"), ({"by": "site"}, "needs a `table`"), ({"by": {}}, "no value")],
)
def test_missing_groups_and_columns_are_named(eyes_run, options, cause):
    with pytest.raises(pk.InputError, match=cause):
        pk.evaluate_predictor(eyes_run, **options)


def test_group_context_needs_groups(eyes, tmp_path):
    with pytest.raises(pk.InputError, match="`group_context` needs groups"):
        pk.train(eyes, tmp_path, group_context=True, **TINY)


def test_predictions_are_mixed_with_the_groups_of_the_test_table(context_run, paired, caplog):
    predictor = context_run.predictor
    weight, single = predictor.group_context.weight, predictor.predict(paired, group=False)
    means = pd.Series(single.scores).groupby(np.arange(20) // 4).transform("mean")
    mixed = predictor.predict(paired)
    np.testing.assert_allclose(mixed.scores, (1 - weight) * single.scores + weight * means, atol=1e-5)
    assert weight > 0.3 and not caplog.text
    assert pd.read_csv(context_run.path / "submission.csv").diagnosis.tolist() == mixed.decisions.tolist()
    assert context_run.validation.score == context_run.score == predictor.score

    ungrouped = predictor.predict([paired / "test_images" / f"{id}.png" for id in single.ids])
    assert "rule for single rows" in caplog.text
    np.testing.assert_array_equal(ungrouped.decisions, predictor.group_context.single_rule.predict(single.scores))


def test_groups_are_taken_by_id_or_in_order(context_run, paired):
    predictor, patients = context_run.predictor, pd.read_csv(paired / "test.csv", index_col=0).patient
    expected = predictor.predict(paired).scores
    for group in (patients.sample(frac=1, random_state=0), patients.to_dict(), patients.tolist()):
        np.testing.assert_allclose(predictor.predict(paired, group=group).scores, expected)
    with pytest.raises(pk.InputError, match="no value for these ids"):
        predictor.predict(paired, group=patients[1:])


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (["7_left", "7_right", "8_left"], [0, 0, 1]),
        (["york_1_left", "york_1_right", "york_2_left"], [0, 0, 1]),
        (["IMG_000", "IMG_001", "IMG_002"], None),
    ],
)
def test_a_prefix_groups_only_ids_of_the_training_form(context_run, ids, expected):
    sources = ["ids that differ only by side", "id prefix 1"]
    context = replace(context_run.predictor.group_context, sources=sources, id_forms=[get_id_form("10_left")])
    groups = find_groups(Unlabelled(ids, []), context)
    assert expected == (None if groups is None else groups.tolist())


def test_a_blend_and_an_export_keep_the_group_context(context_run, paired, site, tmp_path):
    other = pk.train(paired, tmp_path / "other", folds=2, epochs=2, **TINY)
    blend = pk.blend([context_run, other], tmp_path / "blend", weights=[3, 1])
    expected = blend.predictor.predict(paired).scores
    np.testing.assert_allclose(pd.read_csv(blend.path / "test-scores.csv").score, expected, atol=1e-4)
    exported = pk.load_predictor(pk.export_onnx(context_run.predictor, tmp_path / "model.onnx"))
    np.testing.assert_allclose(exported.predict(paired).scores, context_run.predictor.predict(paired).scores, atol=1e-3)
    assert pk.evaluate_predictor(blend, site).score.value > pk.evaluate_predictor(blend, site, group=False).score.value
    assert context_run.predictor.recalibrate(site).group_context.weight > 0


@pytest.mark.parametrize("task", ["ordinal", "multilabel"])
def test_fitted_weights_and_rules_gain_nothing_on_shuffled_labels(task):
    rows, gains, weights = np.arange(120), [], []
    for rng in map(np.random.default_rng, range(25)):
        if task == "ordinal":
            labels, targets, outputs = Grades(tuple("01234")), rng.integers(5, size=120), rng.normal(2, 1, (120, 6))
        else:
            labels, targets, outputs = MultiLabels(tuple("abc")), rng.random((120, 3)) < 0.3, rng.random((120, 6, 3))
        held_out = OutOfFoldPredictions(rows, outputs.mean(1), targets, rows // 2, rows * 0, rows, rows // 2)
        fitted = fit_and_score_rule(replace(held_out, model_outputs=outputs), labels, "exact", group_context=True)
        chance = np.mean([labels.compute_metric(fitted.decisions, rng.permutation(targets)) for _ in range(20)])
        gains.append(labels.compute_metric(fitted.decisions, targets) - chance)
        weights.append(fitted.mixture.group_weight)
    assert np.mean(gains) < 2 * np.std(gains) / 5 and np.mean(np.equal(weights, 0)) > 0.8
