"""Inferred groups, marks, reoriented duplicates, extra data and initial weights."""

import os
import shutil
import uuid
from dataclasses import replace

import cv2
import numpy as np
import pandas as pd
import pytest
from data_builders import write_columns, write_images
from helpers import write_image
from PIL import Image

import proteinkappa as pk
from proteinkappa.datasets.dataset import load_dataset
from proteinkappa.datasets.provenance import create_provenance
from proteinkappa.datasets.splits import make_splits
from proteinkappa.datasets.synthetic import draw_eye
from proteinkappa.samples import groups

ROWS = np.arange(240)
IDS = [f"image{row}" for row in ROWS]
RANDOM_LABELS, BLOCK_LABELS = np.random.default_rng(0).integers(4, size=240), ROWS // 60


def infer_groups(labels=RANDOM_LABELS, ids=IDS, **columns):
    """Return the inferred groups as integers in order of first appearance, or None."""
    levels = pd.DataFrame([id.split("/")[:-1] for id in ids]).rename(columns=lambda depth: f"directory {depth + 1}")
    candidates = [groups.group_by_column(cells) for _, cells in pd.DataFrame(columns).astype(str).items()]
    grouping, *_ = groups.infer_groups(
        candidates + groups.group_by_names(ids, levels), np.eye(4, dtype=bool)[labels], np.full(240, "train")
    )
    return grouping and grouping.codes.tolist()


def load_images(data, extra=None, **options):
    samples = pk.load_samples(data, **options)
    return load_dataset(samples, 32, extra=extra)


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
def test_measurements_that_repeat_by_chance_do_not_displace_or_merge_the_patients(seed):
    rng = np.random.default_rng(seed)
    columns = {"age": rng.integers(20, 90, 240), "bmi": rng.normal(27, 4, 240).round(1)}
    columns |= {"pulse": rng.integers(50, 110, 240), "file_size": rng.integers(10_000, 10_100, 240)}
    for patients in (ROWS // 4, rng.permutation(ROWS // 4)):
        assert infer_groups(**columns, proband=patients) == pd.factorize(patients)[0].tolist()


def test_column_that_nearly_determines_the_label_is_grouped():
    noisy_labels = np.where(ROWS % 25, BLOCK_LABELS, RANDOM_LABELS)
    assert infer_groups(noisy_labels, acquisition=ROWS // 20) == (ROWS // 20).tolist()


@pytest.mark.parametrize(
    "columns",
    [
        {"month": ROWS % 12, "sex": ROWS % 2, "site": ROWS % 3},
        {"plate": ROWS % 2},
        {"well": BLOCK_LABELS},
        {"patient": ROWS},
        {"area": ROWS.clip(3)},
        {"second": np.where(ROWS < 234, BLOCK_LABELS, 4)},
    ],
    ids=["attributes", "too few", "one per class", "unique", "few repeats", "second reader"],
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


@pytest.mark.parametrize("labels", [RANDOM_LABELS, ROWS // 8 % 4], ids=["by row", "by unit"])
@pytest.mark.parametrize(
    "template",
    [
        "P{unit:03}_{index}",
        "10{unit:03}_visit{index}",
        "well{unit:02}_cell{index}",
        "SOB_B_A-14-210{unit:02}-{zoom}-00{index}",
        "P{unit}V{index}",
        "scan {unit} ({index})",
        "visit{index}_P{unit:02}",
        "s{zoom}/{unit}/{index}",
        "clip{unit}/frame_{index:05}",
    ],
)
def test_unit_in_the_ids_is_grouped(template, labels):
    ids = [template.format(unit=row // 8, index=row % 8, zoom=[40, 100][row % 2]) for row in ROWS]
    assert infer_groups(labels, ids) == (ROWS // 8).tolist()


@pytest.mark.parametrize("alphabet", ["abcdefghijklmnop", "0123456789abcdef"], ids=["surname", "pseudonym"])
def test_unit_after_a_counter_is_grouped(alphabet):
    names = list(map("".join, np.random.default_rng(0).choice(list(alphabet), (30, 8))))
    assert infer_groups(ids=[f"{row:04}_{names[row % 30]}" for row in ROWS]) == (ROWS % 30).tolist()


def test_parts_of_uuids_are_not_grouped():
    assert infer_groups(ids=[str(uuid.uuid5(uuid.NAMESPACE_OID, id)) for id in IDS]) is None


@pytest.mark.parametrize("name", ["proband", "patient_pseudonym", "Fallnummer", "x7"])
def test_fine_column_is_grouped_under_any_name(name):
    units = np.random.default_rng(0).permutation(ROWS // 4)
    assert infer_groups(**{name: 100 + units}, camera=ROWS % 3) == pd.factorize(units)[0].tolist()


def test_few_animals_under_an_identifier_name_are_grouped_and_few_sites_are_not():
    assert infer_groups(pig_id=[f"P{row // 30}" for row in ROWS]) == (ROWS // 30).tolist()
    assert infer_groups(site_id=ROWS // 30, camera_id=ROWS % 5) is None


@pytest.mark.parametrize("template", ["{label}_{row}", "{label}/{row:05}", "{label}/img{row}", "{label}_{side}_{row}"])
def test_counter_that_restarts_in_each_class_is_not_grouped(template):
    names = np.array(["none", "mild", "moderate", "severe"])[BLOCK_LABELS]
    ids = [template.format(label=names[row], row=row % 60, side="ab"[row % 2]) for row in ROWS]
    assert infer_groups(BLOCK_LABELS, ids) is None


@pytest.fixture
def graded_root(tmp_path):
    """Write 80 images in eight blocks, of which each pair has one grade."""
    write_images(tmp_path, [f"images/{id}.png" for id in IDS[:80]])
    write_columns(tmp_path / "labels.csv", image=IDS[:80], grade=ROWS[:80] // 20)
    return tmp_path


@pytest.mark.parametrize("name", ["description", "pig"])
def test_coarse_column_that_determines_the_label_needs_an_option(graded_root, name):
    values = [f"{grade} {side}" for grade in ("no", "mild", "moderate", "severe") for side in ("left", "right")]
    table = pd.read_csv(graded_root / "labels.csv").assign(**{name: np.repeat(values, 10)})
    with pytest.raises(pk.InputError, match=rf"8 values of column '{name}'.*group='{name}'.*ignore=\['{name}'\]"):
        pk.load_samples(graded_root, table=table)
    assert len(set(pk.load_samples(graded_root, table=table, group=name).groups)) == 8
    assert pk.load_samples(graded_root, table=table, ignore=[name]).groups is None


def test_coarse_id_prefix_that_determines_the_label_needs_an_option(tmp_path):
    ids = [f"{['WT', 'KO'][row // 40]}_{row // 10 % 4}_{row % 10}" for row in range(80)]
    write_columns(write_images(tmp_path, [f"{id}.png" for id in ids]) / "labels.csv", id=ids, grade=ROWS[:80] // 40)
    with pytest.raises(pk.InputError, match="group='id prefix 2'"):
        pk.load_samples(tmp_path)
    assert pk.load_samples(tmp_path, group="id prefix 2").groups[-1] == "ko_3"
    assert pk.load_samples(tmp_path, ignore=["id prefix 2"]).groups is None


def test_coarse_column_needs_an_option_beside_a_measurement_and_not_beside_patients_that_it_crosses():
    pulse = np.random.default_rng(0).integers(50, 110, 240)
    with pytest.raises(pk.InputError, match="group='pig'"):
        infer_groups(BLOCK_LABELS, pig=ROWS // 30, pulse=pulse)
    assert infer_groups(BLOCK_LABELS, note=BLOCK_LABELS * 2 + ROWS % 2, patient=ROWS // 2) == (ROWS // 2).tolist()


@pytest.mark.parametrize(
    ("template", "size"), [("P{0:03}/scan{1}/{2}", 12), ("slide{0}_x{1}_y{2}", 40), ("{0:08}_{2:03}", 40)]
)
def test_outer_unit_is_preferred_to_a_numbered_part(template, size):
    ids = [template.format(row // size, row % 12, row) for row in ROWS]
    assert infer_groups(ids=ids) == (ROWS // size).tolist()


def test_names_that_spell_out_the_class_and_the_part_are_not_groups(tmp_path):
    parts = ["train"] * 6 + ["val", "test"]
    write_images(
        tmp_path,
        [
            f"kind{label}/{part}/kind{label}_{part}_{row}.png"
            for label in range(12)
            for row, part in enumerate(parts * 2)
        ],
    )
    assert pk.load_samples(tmp_path, task="multilabel").groups is None


def test_second_score_is_not_a_group(graded_root):
    assert (
        pk.load_samples(
            graded_root, table=pd.read_csv(graded_root / "labels.csv").assign(gleason_score=ROWS[:80] // 10)
        ).groups
        is None
    )


def test_column_of_another_table_is_grouped_and_reported(graded_root):
    write_columns(graded_root / "clinical.csv", file=[f"{id}.png" for id in IDS[79::-1]], who=ROWS[:80] // 2)
    samples = pk.load_samples(graded_root)
    assert (samples.group_description, samples.left_out) == ("40 groups by column 'who'", ())
    assert samples.groups[:3].tolist() == ["39", "39", "38"]


@pytest.mark.parametrize("name", ["people.txt", "metadata.json"])
def test_text_or_json_table_is_joined_under_any_name(graded_root, name):
    table = pd.DataFrame({"image": IDS[:80], "who": [f"p{row // 4}" for row in range(80)]})
    text = table.to_json(orient="records") if name.endswith("json") else table.to_csv(sep="\t", index=False)
    (graded_root / name).write_text(text)
    samples = pk.load_samples(graded_root)
    assert (samples.group_description, samples.left_out) == ("20 groups by column 'who'", ())


def test_table_that_joins_on_another_column_is_grouped(graded_root):
    table = pd.read_csv(graded_root / "labels.csv").assign(accession=[f"ACC{row // 2}" for row in range(80)])
    table.to_csv(graded_root / "labels.csv", index=False)
    write_columns(graded_root / "studies.csv", accession=table.accession.unique(), subject=ROWS[:40] % 10)
    assert pk.load_samples(graded_root).group_description == "10 groups by column 'subject'"


def test_attribute_that_a_given_split_separates_is_not_a_group(graded_root):
    table = pd.read_csv(graded_root / "labels.csv").assign(age=ROWS[:80] % 39)
    assert pk.load_samples(graded_root, table=table).group_column == "age"
    assert pk.load_samples(graded_root, table=table.assign(is_valid=ROWS[:80] % 4 == 0)).groups is None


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
    assert pd.factorize(load_dataset(samples, 128).group_ids)[0].tolist() == [*range(48), *range(16)]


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
    assert splits.get_row_indices(0)[1].tolist() == list(range(60, 80))
    assert splits.get_row_indices(0)[0].tolist() == sorted({*range(60), *range(80, 96)} - set(test_rows))


@pytest.mark.parametrize("marks", [["train", "train", "test"], ["train", "valid", "test"]])
def test_cross_validation_excludes_test_rows_and_their_extra_duplicates(eyes, marks):
    table = pd.read_csv(eyes / "train.csv").assign(split=np.repeat(marks, [60, 20, 16]))
    splits = make_splits(load_images(eyes, extra=eyes, table=table), folds=4)
    assert sorted(np.concatenate([splits.get_row_indices(fold)[1] for fold in range(4)])) == list(range(80))
    for train, valid in map(splits.get_row_indices, range(4)):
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


def test_extra_samples_are_matched_by_label_name_and_by_individual(eyes, tmp_path):
    samples, other = pk.load_samples(eyes), pk.make_graded(tmp_path, 2, 1, seed=9)
    table = pd.DataFrame({"photo": ["tr00000", "tr00001"], "severity": [4, 3], "quality": [1, 2]})
    extra = pk.load_samples(other, table=table, label_column="severity", grades=[3, 4])
    samples = replace(samples, individual_names=list(map(str, range(96))))
    dataset = load_dataset(samples, 32, extra=replace(extra, individual_names=["5", "500"]))
    assert dataset.labelled.targets[96:].tolist() == [4, 3]
    assert make_splits(dataset, valid_ids=["tr00005"]).get_row_indices(0)[0][-2:].tolist() == [95, 97]


def test_rows_that_initial_weights_trained_on_are_never_scored(own_eyes):
    dataset = load_images(own_eyes)
    train, valid = make_splits(dataset, valid_share=0.2).get_row_indices(0)
    trained = {"provenances": [create_provenance(dataset.decoded.records[train])]}
    everything = {"provenances": [create_provenance(dataset.decoded.records)]}
    assert make_splits(dataset, seed=3, **trained).get_row_indices(0)[1].tolist() == valid.tolist()
    for options in ({"folds": 3}, {"valid_ids": [dataset.ids[train[0]]]}, everything):
        with pytest.raises(pk.InputError, match="would leak"):
            make_splits(dataset, **trained | options)

    cv2.imwrite(dataset.samples.files[10], cv2.imread(dataset.samples.files[0])[:, ::-1])
    table = pd.read_csv(own_eyes / "train.csv").assign(patient=np.arange(96) // 2)
    splits = make_splits(
        load_images(own_eyes, table=table), folds=3, provenances=[create_provenance(dataset.decoded.records[:1])]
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
