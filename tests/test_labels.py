"""Label columns and split columns give the intended targets, or an error that names the option."""

import unicodedata

import numpy as np
import pandas as pd
import pytest
from data_builders import IDS, LABEL_SETS, write_dataset, write_images

import proteinkappa as pk
from proteinkappa.samples.loading import load_samples_like

GRADES = [0, 1, 2, 3, 4, 0] * 2
VECTORS = [[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 0, 1]] * 3


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("labels"), kind="colour")


@pytest.fixture(params=["file", "frame"])
def load(root, request):
    """Load `columns` from a CSV file that pandas wrote, or from the DataFrame itself."""

    def load_columns(columns, **options):
        frame = pd.DataFrame({"id": IDS, **columns})
        frame.to_csv(root / "train.csv", index=False)
        if request.param == "file":
            return pk.load_samples(root, **options)
        return pk.load_samples(frame, images=root / "train", **options)

    return load_columns


def decode(samples):
    return [set(names) for names in samples.labels.decode(samples.targets)]


@pytest.mark.parametrize(
    "convert", [list, tuple, np.array, lambda row: np.array(row, float), lambda row: np.array(row, bool)]
)
def test_multi_hot_vectors_give_one_class_per_position(load, convert):
    samples = load({"target": list(map(convert, VECTORS))})
    assert (samples.labels.names, samples.targets.astype(int).tolist()) == (("0", "1", "2"), VECTORS)


@pytest.mark.parametrize("separator", [" ", ",", "|", ""])
def test_multi_hot_text_takes_names_from_classes(load, separator):
    samples = load({"target": [separator.join(map(str, row)) for row in VECTORS]}, classes=["x", "y", "z"])
    assert decode(samples)[:4] == [{"x"}, {"y"}, {"z"}, {"x", "z"}]


@pytest.mark.parametrize("convert", [list, tuple, set, np.array, lambda row: list(np.array(row))])
@pytest.mark.parametrize(
    "rows", [[[0, 1], [0], [12]], [["Plasma membrane", "Rods, rings"], ["Plasma membrane"], ["Bruch's"]]]
)
def test_sequences_give_their_items(load, convert, rows):
    samples = load({"label": list(map(convert, rows * 4))})
    assert decode(samples) == [set(map(str, row)) for row in rows * 4]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"label": [[1, 0, 0], [0, 1]] * 6}, "vector of"),
        ({"label": [[0.1, 0.9], [0.7, 0.3]] * 6}, "not among the classes"),
        ({"class": GRADES}, "grades or classes.*`task`"),
        ({"label": range(12)}, "grades or classes.*`task`"),
        ({"grade": ["0", "1,5", "2", "2,3", "1", "0"] * 2}, "mean is outside.*`grades`"),
        ({"label": ["0", "1,5", "2,5"] * 4}, "mean is outside.*`grades`"),
        *[({name: GRADES}, "grades or classes.*`task`") for name in ("label", "target", "tissue")],
        *[
            ({other: [0, 1] * 6, name: GRADES}, f"'{other}', '{name}'.*`label_column`")
            for other, name in [("level", "isup_grade"), ("label", "KL grade"), ("target", "severity")]
        ],
        *[({"label": ["a", "b", "a|b", cell] * 3}, "no label.*`allow_empty`") for cell in ("NA", "n/a", "NULL")],
        ({"label": ["0Normal", "1Doubtful", "2Mild"] * 4}, "grades or classes.*`grades`"),
        *[({"grade": [*GRADES[:-1], code]}, rf"'{code}' a grade.*`exclude_labels`.*\n.*s11") for code in (99, 9, -1)],
        ({"blur": [0, 1] * 6, "fold": [0, 0, 1] * 4}, "a class, or two folds.*`label_column`.*`fold_column`"),
        ({"blur": [0, 1] * 6, "dust": [1, None, 0] * 4}, "`allow_empty`"),
        ({"grade": GRADES, "split": ["train", "reserve"] * 6}, "`fold_column`.*\n.*'reserve'"),
        ({"grade": GRADES, "is_valid": [0, 1, 2] * 4}, "true or false"),
    ],
)
def test_ambiguous_labels_name_the_option(load, columns, message):
    with pytest.raises(pk.InputError, match=message):
        load(columns)


@pytest.mark.parametrize(
    "names",
    [
        ["Plasma membrane", "Nuclear membrane", "Nuclear speckles"],
        ["Mild DR", "No DR", "Severe DR"],
        ["severe", "very severe", "none"],
    ],
)
def test_names_of_several_words_need_label_sep(load, names):
    with pytest.raises(pk.InputError, match=r"one name or several.*`label_sep`"):
        load({"label": names * 4}, task="multilabel")
    for options in ({"label_sep": "|"}, {"classes": names}):
        assert decode(load({"label": names * 4}, **options)) == [{name} for name in names * 4]


def test_words_that_occur_alone_are_labels(load):
    assert load({"label": ["haze", "road", "haze road", "road water"] * 3}).labels.names == ("haze", "road", "water")


def test_name_or_option_selects_the_task_for_integers(load):
    assert load({"severity": range(12)}).targets.tolist() == list(range(12))
    assert load({"class": GRADES}, task="ordinal").targets.tolist() == GRADES
    assert decode(load({"class": GRADES}, task="multilabel")) == [{str(grade)} for grade in GRADES]
    with pytest.raises(pk.InputError, match=r"`grades`.*gives the order"):
        load({"label": ["2Mild", "0Normal", "1Doubtful"] * 4}, task="ordinal")


def test_exclude_labels_drops_and_reports_rows(load):
    samples = load({"grade": [99, *GRADES[1:]]}, exclude_labels=[99])
    assert (samples.ids, samples.targets.tolist()) == (IDS[1:], GRADES[1:])
    assert "1 rows labelled '99'" in samples.describe()[-1]


def test_options_resolve_a_class_called_fold(load):
    columns = {"blur": [0, 1] * 6, "dust": [1] * 12, "fold": [0, 0, 1] * 4}
    as_class, as_folds = load(columns, label_column=list(columns)), load(columns, fold_column="fold")
    assert (as_class.labels.names, as_class.folds) == (("blur", "dust", "fold"), None)
    assert (as_folds.labels.names, as_folds.folds.tolist()) == (("blur", "dust"), ["0", "0", "1"] * 4)


def test_allow_empty_reads_blank_indicators_as_zero(load):
    samples = load({"Edema": [1, None, 0] * 4, "Effusion": [None, 1, 1] * 4}, allow_empty=True)
    assert decode(samples) == [{"Edema"}, {"Effusion"}, {"Effusion"}] * 4


def test_missing_value_is_an_empty_cell_unless_it_is_among_the_classes(load):
    columns = {"label": ["a", "b", "a|b", "NA"] * 3}
    assert decode(load(columns, allow_empty=True))[2:4] == [{"a", "b"}, set()]
    assert decode(load(columns, classes=["a", "b", "NA"]))[3] == {"NA"}


@pytest.mark.parametrize(
    ("name", "others"),
    [
        ("grade", {"image_quality_grade": [0, 1, 2] * 4, "zoom_level": [1, 2] * 6, "label_source": ["a", "b"] * 6}),
        ("grade", {"dr_grade": [grade + 1 for grade in GRADES]}),
        ("kl_grade", {"camera": ["a", "b"] * 6, "smoker": [0, 1] * 6, "bmi": range(20, 32)}),
        ("retinopathy", {"age": range(12), "Sex": [0, 1] * 6, "ref": [f"K-{row}" for row in range(12)]}),
    ],
)
def test_metadata_is_not_a_second_label_column(load, name, others):
    assert load({name: GRADES} | others, task="ordinal").header == ("id", name)


@pytest.mark.parametrize("template", ["{site}/{grade}/{name}", "{grade}/{site}/{name}", "train/{site}/{grade}/{name}"])
def test_two_directory_levels_that_could_be_the_labels_need_an_option(tmp_path, template):
    rows = [(site, grade, row) for site in ("Leeds", "York") for grade in range(4) for row in range(3)]
    write_images(
        tmp_path, [template.format(site=row[0], grade=row[1], name="{}_{}_{}.png".format(*row)) for row in rows]
    )
    with pytest.raises(pk.InputError, match=r"'directory 1' .* and 'directory 2' .*`label_column`"):
        pk.load_samples(tmp_path)
    level = "directory 1" if template.startswith("{grade}") else "directory 2"
    for options in ({"label_column": level, "task": "ordinal"}, {"grades": range(4)}):
        samples = pk.load_samples(tmp_path, **options)
        assert (samples.labels.names, samples.groups) == (("0", "1", "2", "3"), None)


@pytest.mark.parametrize("template", ["{label}/{unit}/{row}.png", "{unit}/{label}/{row}.png"])
@pytest.mark.parametrize("unit", ["Patient_{:02}", "K{:03}", "9{:06}"])
def test_directory_per_patient_is_the_group_and_not_the_label(tmp_path, template, unit):
    names = [template.format(label="ab"[row // 3 % 2], unit=unit.format(row // 3), row=row % 3) for row in range(60)]
    samples = pk.load_samples(write_images(tmp_path, names), task="multilabel")
    assert (samples.labels.names, len(set(samples.groups))) == (("a", "b"), 20)


def test_unicode_forms_are_one_class(load):
    samples = load({"label": ["Vésicule", unicodedata.normalize("NFD", "Vésicule"), "Vésicule|Noyau"] * 4})
    assert (samples.labels.names, samples.targets[:, 1].all()) == (("Noyau", "Vésicule"), True)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"is_valid": [0, 0, 1]}, ["train", "train", "valid"]),
        ({"Is Valid": [False, True, False]}, ["train", "valid", "train"]),
        ({"is_test": [0.0, 0.0, 1.0]}, ["train", "train", "test"]),
        ({"Split": ["TRAIN", "Val", "test"]}, ["train", "valid", "test"]),
        ({"part": ["Training", "Validation", "Testing"]}, ["train", "valid", "test"]),
        ({"set": ["train", "train", "test"], "fold": [0, 1, None]}, ["0", "1", "test"]),
        ({"kfold": [0, 1, -1]}, ["0", "1", "train"]),
        ({"fold_change": [2, 2, 3], "Fold No.": [1, 2, 2]}, ["1", "2", "2"]),
    ],
)
def test_split_columns_give_normalised_marks(load, columns, expected):
    columns = {"severity": GRADES} | {name: values * 4 for name, values in columns.items()}
    for options in ({}, {"fold_column": list(columns)[-1]}):
        assert load(columns, **options).folds.tolist() == expected * 4


def test_unlabelled_test_rows_are_left_out(load):
    samples = load({"grade": [0, 1, None] * 4, "split": ["train", "val", "test"] * 4})
    assert (samples.targets.tolist(), samples.folds.tolist()) == ([0, 1] * 4, ["train", "valid"] * 4)


def test_groups_come_from_a_column_or_from_values(load):
    patients = pd.Series(np.arange(12) // 2, name="patient")
    columns, expected = {"severity": GRADES, "patient": patients}, patients.astype(str).tolist()
    for group in (None, "Patient", patients, patients.to_numpy(), patients.tolist()):
        assert load(columns, group=group).groups.tolist() == expected
    ungrouped = load(columns, group=False)
    assert (ungrouped.groups, ungrouped.left_out[0]) == (None, "the columns 'patient'")


def test_loaded_samples_are_accepted_as_data(load):
    samples = load({"label": LABEL_SETS})
    assert pk.load_samples(samples, task="multilabel") is samples
    for options in ({"task": "ordinal"}, {"group": "patient"}):
        with pytest.raises(pk.InputError, match=next(iter(options))):
            pk.load_samples(samples, **options)


def test_other_data_is_converted_to_the_classes_by_name(tmp_path):
    main = pk.load_samples(write_dataset(tmp_path / "main", ["{id}_red.png", "{id}_green.png"]))
    other = write_dataset(tmp_path / "other", ["red/{id}.png", "green/{id}.png"], c=[1, 0] * 6, b=[1] * 12)
    for data in (other, pk.load_samples(other, channels=["green", "red"])):
        samples = load_samples_like(data, main.labels, main.layout)
        assert samples.targets[:2].tolist() == [[False, True, True], [False, True, False]]
        assert samples.files[0] == (str(other / "train/red/s00.png"), str(other / "train/green/s00.png"))


def test_grey_images_with_ordered_names_are_not_assumed_to_be_classes(tmp_path):
    write_images(tmp_path, [f"{name}/{name}{index}.png" for name in ("0Normal", "1Doubtful") for index in "ab"])
    with pytest.raises(pk.InputError, match="grades or classes"):
        pk.load_samples(tmp_path)
