"""Inferred groups, marks, reoriented duplicates, extra data and initial weights."""

import os
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pandas as pd
import pytest
from helpers import write_image
from PIL import Image

import proteinkappa as pk
from proteinkappa.datasets.dataset import load_dataset
from proteinkappa.datasets.provenance import create_provenance
from proteinkappa.datasets.splits import make_splits
from proteinkappa.datasets.synthetic import draw_eye
from proteinkappa.samples.groups import find_groups

ROWS = np.arange(240)
IDS = [f"image{row}" for row in ROWS]
RANDOM_LABELS, BLOCK_LABELS = np.random.default_rng(0).integers(4, size=240), ROWS // 60


def infer_groups(labels=RANDOM_LABELS, ids=IDS, **columns):
    """Return the inferred groups as integers in order of first appearance, or None."""
    grouping = find_groups(ids, pd.DataFrame(columns, index=ROWS).astype(str), np.eye(4, dtype=bool)[labels])
    return grouping and pd.factorize(grouping.values)[0].tolist()


def load_images(data, extra=None, **options):
    samples = pk.load_samples(data, **options)
    return load_dataset(samples, samples.spec(32), extra=extra)


@pytest.mark.parametrize(
    "pattern",
    [
        "{0}_left|{0}_right",
        "{0}_OD.jpg|{0}_OS.jpg",
        "9{0}L|9{0}R",
        "p{0}/left.png|p{0}/right.png",
        "left/{0}|right/{0}",
        "L-{0}|R-{0}",
        "0/{0}_left|2/{0}_right",
        "eye{0}Left|eye{0}Right",
        "{0}_l_a|{0}_r_a",
        "{0}.left|{0}.right",
    ],
)
def test_ids_that_differ_only_by_side_are_grouped(pattern):
    assert infer_groups(ids=[pattern.split("|")[row % 2].format(row // 2) for row in ROWS]) == (ROWS // 2).tolist()


@pytest.mark.parametrize(
    "pattern",
    [
        "P{0}-OS-{1}|P{0}-OD-{1}",
        "P_{0}_LEFT_CC|P_{0}_RIGHT_MLO",
        "train/patient{0}/study1/a|train/patient{0}/study2/b",
        "person{0}_virus_{1}|person{0}_bacteria_{1}",
        "x/A{0}_s1|x/A{0}_s2",
        "{0:08}_000.png|{0:08}_001.png",
        "photo{0}_jpg.rf.a{1:031}|photo{0}_jpg.rf.b{1:031}",
        "r01c{0}f01p01|r01c{0}f02p01",
        "cell{0}_z00.tif|cell{0}_z01.tif",
    ],
)
def test_ids_of_one_individual_or_well_are_grouped(pattern):
    ids = [pattern.split("|")[row % 2].format(row // 2, row) for row in ROWS]
    assert infer_groups(ids=ids) == (ROWS // 2).tolist()


@pytest.mark.parametrize("pattern", ["r{:02}c01", "colour_{}", "{}_left", "{:x}", "case_{}", "2024_frame{}", "{}_s1"])
def test_unpaired_ids_are_not_grouped(pattern):
    assert infer_groups(ids=list(map(pattern.format, ROWS))) is None


@pytest.mark.parametrize(
    "name", ["patient", "Patient ID", "subject_no", "Metadata_Well", "lesion_id", "slide", "FOV", "case"]
)
def test_column_named_for_a_unit_is_grouped(name):
    assert infer_groups(**{name: ROWS // 6}) == (ROWS // 6).tolist()


@pytest.mark.parametrize(
    ("name", "template"), [("eid", "{}"), ("RID", "{}"), ("hospital_no", "{}"), ("ref", "K-{:03}"), ("nhs", "9{:06}")]
)
def test_identifier_under_an_unknown_name_is_grouped(name, template):
    assert infer_groups(**{name: [template.format(row // 2) for row in ROWS]}) == (ROWS // 2).tolist()


def test_unknown_column_whose_rows_often_share_a_label_is_grouped():
    labels = np.where(ROWS % 6 == 0, RANDOM_LABELS, RANDOM_LABELS[ROWS // 3])
    labels[::7] = RANDOM_LABELS[::-1][::7]
    assert infer_groups(labels, who=ROWS // 3) == (ROWS // 3).tolist()


@pytest.mark.parametrize("seed", range(1, 6))
def test_measurements_that_repeat_by_chance_are_not_grouped(seed):
    rng = np.random.default_rng(seed)
    columns = {"age": rng.integers(20, 90, 240), "bmi": rng.normal(27, 4, 240).round(1)}
    columns |= {"pulse": rng.integers(50, 110, 240), "file_size": rng.integers(10_000, 10_100, 240)}
    assert infer_groups(**columns) is None


def test_column_that_nearly_determines_the_label_is_grouped():
    noisy_labels = np.where(ROWS % 25, BLOCK_LABELS, RANDOM_LABELS)
    assert infer_groups(noisy_labels, acquisition=ROWS // 20) == (ROWS // 20).tolist()


@pytest.mark.parametrize(
    "columns",
    [
        {"patient_age": ROWS % 50, "sex": ROWS % 2, "site": ROWS % 3},
        {"plate": ROWS % 2},
        {"well": BLOCK_LABELS},
        {"patient": ROWS},
        {"area": ROWS.clip(3)},
        {"keywords": np.where(BLOCK_LABELS, ROWS // 10, 0)},
    ],
    ids=["attributes", "too few", "one per class", "unique", "few repeats", "one class in one group"],
)
def test_other_columns_are_not_grouped(columns):
    assert infer_groups(BLOCK_LABELS, **columns) is None


def test_coarsest_nested_column_that_can_be_split_is_chosen():
    columns = {"field": ROWS // 2, "well": ROWS // 10, "plate": ROWS // 60}
    assert infer_groups(BLOCK_LABELS, **columns) == (ROWS // 10).tolist()
    assert infer_groups(lesion=ROWS // 2, patient=ROWS // 8, visit=ROWS % 6) == (ROWS // 8).tolist()


def test_field_numbers_that_restart_in_each_well_do_not_merge_the_wells():
    assert infer_groups(BLOCK_LABELS, well=ROWS // 30, field=ROWS % 15) == (ROWS // 30).tolist()


def test_missing_unit_values_do_not_form_a_group():
    assert np.bincount(infer_groups(patient=np.where(ROWS < 100, "unknown", (ROWS // 2).astype(str)))).max() == 2


def test_inferred_groups_are_reported_and_kept_in_one_fold(eyes):
    table = pd.read_csv(eyes / "train.csv").assign(patient=np.arange(96) // 4)
    assert "24 groups by column 'patient'" in repr(pk.audit(eyes, table=table))
    assigned = make_splits(load_images(eyes, table=table), folds=3).assigned
    assert np.ptp(assigned.reshape(24, 4), axis=1).max() == 0


def test_flipped_and_turned_duplicates_share_a_fold(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(20):
        image = cv2.resize(rng.integers(60, 200, (16, 16, 3), dtype=np.uint8), (48, 40), interpolation=cv2.INTER_CUBIC)
        for variant in range(8):
            write_image(tmp_path / f"s{index * 8 + variant}.jpg", np.rot90(image[:: 1 if variant < 4 else -1], variant))
    table = pd.DataFrame({"id": [f"s{row}" for row in range(160)], "grade": np.arange(160) // 8 % 4})
    dataset = load_images(table, images=tmp_path)
    assert pd.factorize(dataset.group_ids)[0].tolist() == (np.arange(160) // 8).tolist()
    assert np.ptp(make_splits(dataset, folds=4).assigned.reshape(20, 8), axis=1).max() == 0


def test_small_resized_and_recompressed_reorientations_share_a_group(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(48):
        eye = draw_eye(2, 128, rng)
        Image.fromarray(eye).save(tmp_path / f"a{index}.png")
        if index < 16:
            turned = np.rot90(eye[:: 1 if index % 8 < 4 else -1], index)
            smaller = cv2.resize(turned, (96, 96), interpolation=cv2.INTER_AREA)
            Image.fromarray(smaller).save(tmp_path / f"b{index}.jpg")
    ids = [f"a{index}" for index in range(48)] + [f"b{index}" for index in range(16)]
    samples = pk.load_samples(pd.DataFrame({"id": ids, "grade": np.arange(64) % 4}), images=tmp_path)
    assert pd.factorize(load_dataset(samples, samples.spec(128)).group_ids)[0].tolist() == [*range(48), *range(16)]


def test_blank_images_do_not_join_groups(own_eyes):
    for row in range(0, 96, 4):
        write_image(own_eyes / f"train_images/tr{row:05}.png", np.zeros((48, 48, 3), np.uint8))
    table = pd.read_csv(own_eyes / "train.csv").assign(patient=np.arange(96) // 4)
    assert len(set(load_images(own_eyes, table=table).group_ids)) == 24


@pytest.mark.parametrize(
    ("column", "marks"),
    [("split", ["train", "val", "test"]), ("Set", ["TRAIN", "Validation", "Testing"]), ("is_valid", [0, 1, 0])],
)
def test_marked_rows_train_validate_and_test(eyes, column, marks):
    table = pd.read_csv(eyes / "train.csv").assign(**{column: np.repeat(marks, [60, 20, 16])})
    splits = make_splits(load_images(eyes, table=table))
    test_rows = [] if column == "is_valid" else list(range(80, 96))
    assert splits.test_rows.tolist() == test_rows
    assert splits.rows(0)[1].tolist() == list(range(60, 80))
    assert splits.rows(0)[0].tolist() == sorted({*range(60), *range(80, 96)} - set(test_rows))


@pytest.mark.parametrize("marks", [["train", "train", "test"], ["train", "valid", "test"]])
def test_cross_validation_excludes_test_rows_and_their_extra_duplicates(eyes, marks):
    table = pd.read_csv(eyes / "train.csv").assign(split=np.repeat(marks, [60, 20, 16]))
    splits = make_splits(load_images(eyes, extra=eyes, table=table), folds=4)
    assert sorted(np.concatenate([splits.rows(fold)[1] for fold in range(4)])) == list(range(80))
    for train, valid in map(splits.rows, range(4)):
        assert set(train % 96) == set(range(80)) - set(valid)


def test_notes_report_a_separated_group_and_a_shifted_test_set(own_eyes):
    table = pd.read_csv(own_eyes / "train.csv").assign(split=np.repeat(["train", "valid", "test"], [61, 19, 16]))
    assert make_splits(load_images(own_eyes, table=table)).notes == []
    for row in range(80, 96):
        path = own_eyes / f"train_images/tr{row:05}.png"
        cv2.imwrite(str(path), cv2.imread(str(path)) // 3)
    leak, shift = make_splits(load_images(own_eyes, table=table.assign(patient=np.arange(96) // 4))).notes
    assert "3 validation rows have a duplicate or a row of their group in training" in leak
    assert "test images differ" in shift


def test_extra_samples_are_matched_by_label_name_and_by_side(eyes, tmp_path):
    samples, other = pk.load_samples(eyes), pk.make_graded(tmp_path, 2, 1, seed=9)
    table = pd.DataFrame({"photo": ["tr00000", "tr00001"], "severity": [4, 3], "quality": [1, 2]})
    extra = pk.load_samples(other, table=table, label_column="severity", grades=[3, 4])
    samples = replace(samples, ids=[f"{row}_left" for row in range(96)])
    dataset = load_dataset(samples, samples.spec(32), extra=replace(extra, ids=["5_right", "500_right"]))
    assert dataset.labelled.targets[96:].tolist() == [4, 3]
    assert make_splits(dataset, valid_ids=["5_left"]).rows(0)[0][-2:].tolist() == [95, 97]


def test_rows_that_initial_weights_trained_on_are_never_scored(own_eyes):
    dataset = load_images(own_eyes)
    train, valid = make_splits(dataset, valid_share=0.2).rows(0)
    trained = {"provenance": create_provenance(dataset.decoded.records[train])}
    everything = {"provenance": create_provenance(dataset.decoded.records)}
    assert make_splits(dataset, seed=3, **trained).rows(0)[1].tolist() == valid.tolist()
    for options in ({"folds": 3}, {"valid_ids": [dataset.ids[train[0]]]}, everything):
        with pytest.raises(pk.InputError, match="would leak"):
            make_splits(dataset, **trained | options)

    cv2.imwrite(dataset.samples.files[10], cv2.imread(dataset.samples.files[0])[:, ::-1])
    table = pd.read_csv(own_eyes / "train.csv").assign(patient=np.arange(96) // 2)
    splits = make_splits(
        load_images(own_eyes, table=table), folds=3, provenance=create_provenance(dataset.decoded.records[:1])
    )
    assert np.flatnonzero(splits.assigned < 0).tolist() == [0, 1, 10, 11]


def test_audit_with_no_readable_image_lists_them(own_eyes):
    for path in own_eyes.glob("*_images/*"):
        path.write_bytes(b"not an image")
    result = pk.audit(own_eyes)
    assert (result.can_train, len(result.unreadable), result.usual_size) == (False, 103, None)
    assert "tr00000.png is unreadable" in repr(result)


def test_audit_escapes_control_characters_and_latin_1_names(own_eyes):
    table = pd.read_csv(own_eyes / "train.csv")
    table.loc[0, "id_code"] = "a\x1b[2J"
    for name in ("sample_submission.csv", "test.csv"):
        (own_eyes / name).unlink(missing_ok=True)
    shutil.copy(own_eyes / "train_images/tr00001.png", own_eyes / "test_images" / os.fsdecode(b"5\xb5m.png"))
    text = repr(pk.audit(own_eyes, table=table))
    assert r"a\x1b[2J.png is missing" in text
    assert "tr00001, 5" in text
    assert text.replace("\n", "").isprintable()
