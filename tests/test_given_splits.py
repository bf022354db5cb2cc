"""Splits that a data set gives as id lists, abbreviations or holdout directories."""

import json
import pickle
import shutil

import numpy as np
import pytest
from data_builders import IDS, LABEL_SETS, write_columns, write_dataset, write_images

import proteinkappa as pk
from proteinkappa.datasets.dataset import load_dataset, load_training_samples
from proteinkappa.datasets.splits import make_splits

MARKS = ["train"] * 6 + ["valid"] * 3 + ["test"] * 3
PARTS = IDS[:6], IDS[6:9], IDS[9:]


def write_unsplit_dataset(root, **columns):
    write_columns(root / "labels.csv", id=IDS, label=LABEL_SETS, **columns)
    return write_images(root, [f"images/{id}.png" for id in IDS])


@pytest.mark.parametrize(
    ("names", "header", "line"),
    [
        (["train.txt", "val.txt", "test.txt"], "", "{}\n"),
        (["splits/Train.lst", "splits/Dev.lst", "splits/Test.lst"], "", "./images/{}.png 1\r\n"),
        (["ImageSets/Main/trainval.txt", "ImageSets/Main/val.txt", "ImageSets/Main/test.txt"], "", "{}.PNG\n"),
        (["tr_names.txt", "val_names.txt", "holdout_names.txt"], "", "{},"),
        (["train_ids.txt", "valid_ids.csv", "test_ids.csv"], "image,camera\n", '"{}",a\n'),
    ],
)
def test_id_lists_mark_the_split(tmp_path, names, header, line):
    write_unsplit_dataset(tmp_path)
    for name, ids in zip(names, PARTS, strict=True):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(header + "".join(map(line.format, ids)))
    samples = pk.load_samples(tmp_path)
    assert (samples.ids, samples.folds.tolist(), samples.left_out) == (IDS, MARKS, ())


def test_list_of_patients_marks_their_rows(tmp_path):
    write_unsplit_dataset(tmp_path, patient_id=[row // 3 for row in range(12)])
    (tmp_path / "test_patients.txt").write_text("0\n3\n")
    assert pk.load_samples(tmp_path).folds.tolist() == ["test"] * 3 + ["train"] * 6 + ["test"] * 3


def test_id_lists_mark_class_directories(tmp_path):
    write_images(tmp_path, [f"images/{name}/{number}.png" for name in ("nucleus", "cytosol") for number in range(3)])
    (tmp_path / "test.txt").write_text("nucleus/1\ncytosol/2\n")
    samples = pk.load_samples(tmp_path, task="multilabel")
    assert samples.folds.tolist() == ["train", "train", "test", "train", "test", "train"]


def test_rows_in_no_list_are_left_out(tmp_path):
    write_unsplit_dataset(tmp_path)
    for name, ids in zip(["train.txt", "val.txt"], PARTS, strict=False):
        (tmp_path / name).write_text("\n".join(ids))
    samples = pk.load_samples(tmp_path)
    assert (samples.ids, samples.left_out[0]) == (IDS[:9], "3 rows in none of the split's id lists")


def test_list_of_a_test_directory_does_not_mark_training_rows_with_the_same_names(tmp_path):
    write_images(write_dataset(tmp_path), [f"test/{id}.png" for id in IDS[:3]])
    write_columns(tmp_path / "test.csv", id=IDS[:3])
    assert pk.load_samples(tmp_path).folds is None


@pytest.mark.parametrize("names", [("TR", "VA", "TE"), ("trn", "vld", "tst"), ("train", "dev", "eval")])
def test_split_column_is_recognised_by_its_values(tmp_path, names):
    cells = [names[["train", "valid", "test"].index(mark)] for mark in MARKS]
    assert pk.load_samples(write_unsplit_dataset(tmp_path, cohort=cells)).folds.tolist() == MARKS


def test_state_abbreviations_are_not_a_split(tmp_path):
    assert pk.load_samples(write_unsplit_dataset(tmp_path, state=["VA", "TX", "TE"] * 4)).folds is None


@pytest.mark.parametrize(
    ("names", "expected"), [(["train", "holdout"], {"test"}), (["train", "val", "holdout"], {"valid", "test"})]
)
def test_holdout_directory_never_trains(tmp_path, names, expected):
    write_images(tmp_path, [f"{part}/{name}/{part}{name}.png" for part in names for name in "ab"])
    assert set(pk.load_samples(tmp_path, task="multilabel").folds[2:]) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("splits.csv", "image,split\n" + "".join(f"{id},{mark}\n" for id, mark in zip(IDS, MARKS, strict=True))),
        ("split.json", json.dumps(dict(zip(["train", "val", "test"], PARTS, strict=True)))),
    ],
    ids=["table", "json"],
)
def test_one_file_assigns_all_parts(tmp_path, name, text):
    (write_unsplit_dataset(tmp_path) / name).write_text(text)
    samples = pk.load_samples(tmp_path)
    assert samples.folds.tolist() == MARKS
    assert f"by {name!r}" in samples.describe()[-1]


@pytest.mark.parametrize("name", ["val_predictions.csv", "eval_log.txt", "train_blurry.txt"])
def test_other_files_with_ids_do_not_mark_the_split(tmp_path, name):
    (write_unsplit_dataset(tmp_path) / name).write_text("\n".join(IDS[:3]))
    (tmp_path / "held_out.txt").write_text("\n".join(IDS[9:]))
    samples = pk.load_samples(tmp_path)
    assert samples.folds.tolist() == ["train"] * 9 + ["test"] * 3
    assert samples.left_out == (repr(name),)


@pytest.mark.parametrize(("name", "flags"), [("holdout", "01"), ("in_test_set", "01"), ("is_training_image", "10")])
def test_boolean_column_named_for_a_part_is_followed(tmp_path, name, flags):
    samples = pk.load_samples(write_unsplit_dataset(tmp_path, **{name: [flags[0]] * 9 + [flags[1]] * 3}))
    assert (samples.folds == "train").tolist() == [True] * 9 + [False] * 3


def write_lists(root, **lists):
    for name, entries in lists.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("\n".join(map(str, entries)))
    return root


def get_test_ids(root, **options):
    samples = pk.load_samples(root, **options)
    return (
        []
        if samples.folds is None
        else [id for id, mark in zip(samples.ids, samples.folds, strict=True) if mark == "test"]
    )


@pytest.mark.parametrize(
    "names",
    [
        ("train_fold1.txt", "test_fold1.txt"),
        ("trainlist01.txt", "testlist01.txt"),
        ("annotations/trainval.txt", "annotations/test.txt"),
        ("meta/official/v2/Training.lst", "meta/official/v2/Hold-out.lst"),
        ("images/train.txt", "images/test.txt"),
        ("splits/train/ids.txt", "splits/test/ids.txt"),
        ("ddr_train.txt", "ddr_test.txt"),
        ("tr.txt", "te.txt"),
    ],
)
def test_lists_are_followed_under_any_name_and_in_any_directory(tmp_path, names):
    write_lists(write_unsplit_dataset(tmp_path), **dict(zip(names, [IDS[:9], IDS[9:]], strict=True)))
    assert get_test_ids(tmp_path) == IDS[9:]


@pytest.mark.parametrize("entries", [["s9", "s010", "s011"], ["s09", "s10", "s1l"], ["s9"], ["alice", "bob"]])
@pytest.mark.parametrize("name", ["test.txt", "val_ids.csv"])
def test_entry_that_matches_no_sample_is_refused(tmp_path, entries, name):
    write_lists(write_unsplit_dataset(tmp_path), **{name: entries})
    with pytest.raises(pk.InputError, match=rf"(?s){name}.*match no sample.*`ignore`.*{entries[-1]}"):
        pk.load_samples(tmp_path)
    assert pk.load_samples(tmp_path, ignore=[name]).folds is None


def test_unrelated_or_unreadable_files_need_no_option(tmp_path):
    files = {"test.json": [3], "val.txt": [], "dump.csv": ["\0"], "book.xlsx": ["x"], "train_log.txt": ["epoch 1"]}
    write_lists(write_unsplit_dataset(tmp_path), **files, **{"run/summary.json": ["{}"], "run/test.txt": IDS[:3]})
    (tmp_path / "link.txt").symlink_to(tmp_path / "absent")
    assert pk.load_samples(tmp_path).folds is None


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("splits.yaml", f"train: {IDS[:9]}\ntest: {IDS[9:]}".encode()),
        ("test_ids", "\n".join(IDS[9:]).encode()),
        ("test.jsonl", "\n".join(json.dumps({"image": id}) for id in IDS[9:]).encode()),
        ("val_ids.pkl", pickle.dumps(IDS[9:])),
    ],
    ids=["yaml", "no suffix", "jsonl", "pickle"],
)
def test_list_in_an_unsupported_format_needs_an_option(tmp_path, name, content):
    (write_unsplit_dataset(tmp_path) / name).write_bytes(content)
    with pytest.raises(pk.InputError, match=rf"{name}.*not supported.*`ignore`"):
        pk.load_samples(tmp_path)
    assert pk.load_samples(tmp_path, ignore=[name]).folds is None
    assert get_test_ids(write_lists(tmp_path, **{"test.txt": IDS[9:]})) == IDS[9:]


def test_scripts_and_logs_named_for_a_part_need_no_option(tmp_path):
    files = {"test.py": ["image = read_image('s01.png')"], "test.log": IDS, "val_predictions.pkl": IDS}
    assert pk.load_samples(write_lists(write_unsplit_dataset(tmp_path), **files)).folds is None


def test_entries_of_unlabelled_images_are_harmless(tmp_path):
    write_images(write_lists(write_unsplit_dataset(tmp_path), **{"test.txt": ["s11", "s12"]}), ["images/s12.png"])
    assert get_test_ids(tmp_path) == ["s11"]


def test_lists_of_several_folds_need_an_option(tmp_path):
    lists = {f"{part}_fold{fold}.txt": PARTS[fold] for part in ["test"] for fold in (1, 2)}
    lists |= {f"train_fold{fold}.txt": sorted({*IDS} - {*PARTS[fold]}) for fold in (1, 2)}
    with pytest.raises(pk.InputError, match=r"several splits.*`ignore`"):
        pk.load_samples(write_lists(write_unsplit_dataset(tmp_path), **lists))
    assert get_test_ids(tmp_path, ignore=["*fold1*"]) == IDS[9:]


def test_list_that_only_mentions_a_part_needs_an_option(tmp_path):
    write_lists(write_unsplit_dataset(tmp_path), **{"smoke_test.txt": IDS[:3], "test_notes.txt": ["Redo row 3"]})
    with pytest.raises(pk.InputError, match=r"smoke_test.txt.*`ignore`"):
        pk.load_samples(tmp_path)
    assert pk.load_samples(tmp_path, ignore=["smoke_test.txt"]).folds is None


@pytest.mark.parametrize(
    ("name", "other", "cell"),
    [
        ("test_set", "N", "Y"),
        ("Testing", "", "x"),
        ("is_holdout", "FALSE", "TRUE"),
        ("dataset", "", "test"),
        ("cohort", "training (Leeds)", "test (Leeds)"),
        ("origin", "train", "Test site B"),
    ],
)
def test_column_with_one_reading_is_followed(tmp_path, name, other, cell):
    assert get_test_ids(write_unsplit_dataset(tmp_path, **{name: [other] * 9 + [cell] * 3})) == IDS[9:]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("set", "012"),
        ("Subset", "ABC"),
        ("ml_split", "123"),
        ("train_val_test", "012"),
        ("holdout", "012"),
        ("reserved_for_testing", "NNY"),
        ("cohort", ["discovery", "discovery", "test"]),
        ("arm", ["main", "main", "Leeds test"]),
    ],
)
def test_column_without_one_reading_needs_an_option(tmp_path, name, values):
    write_unsplit_dataset(tmp_path, **{name: [values[0]] * 6 + [values[1]] * 3 + [values[2]] * 3})
    with pytest.raises(pk.InputError, match=rf"{name}.*`split_values`.*`ignore`"):
        pk.load_samples(tmp_path)
    assert get_test_ids(tmp_path, split_values={values[0]: "train", values[1]: "train", values[2]: "test"}) == IDS[9:]
    assert pk.load_samples(tmp_path, ignore=[name]).folds is None


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("notes", ["", "repeat eye test", "needs validation by a senior"]),
        ("test_date", ["2024-01-05", "2024-02-01", "2024-03-09"]),
        ("test_result", [0, 0, 1]),
        ("test_name", ["OCT", "fundus", "OCT"]),
        ("status", ["valid", "invalid", "invalid"]),
        ("valid", [1, 1, 0]),
        ("phase", [1, 2, 3]),
        ("dataset", ["APTOS", "IDRiD", "APTOS"]),
        ("vehicle", ["train", "bus", "car"]),
        ("timepoint", ["pretest", "latest", "interval"]),
    ],
)
def test_metadata_that_resembles_a_split_needs_no_option(tmp_path, name, values):
    samples = pk.load_samples(write_unsplit_dataset(tmp_path, **{name: values * 4}))
    assert (samples.folds, samples.left_out) == (None, (f"the columns {name!r}",))


def test_refusal_of_split_codes_shows_each_code_once(tmp_path):
    with pytest.raises(pk.InputError) as error:
        pk.load_samples(write_unsplit_dataset(tmp_path, partition=[0] * 8 + [1, 1, 2, 2]))
    assert [line[-3:] for line in str(error.value).splitlines()[1:]] == ["'0'", "'1'", "'2'"]


def test_columns_that_disagree_need_an_option(tmp_path):
    write_unsplit_dataset(tmp_path, split1=MARKS, split2=MARKS[::-1])
    with pytest.raises(pk.InputError, match="another column"):
        pk.load_samples(tmp_path)
    assert pk.load_samples(tmp_path, fold_column="split1").folds.tolist() == MARKS


@pytest.mark.parametrize(
    ("template", "train", "test"),
    [
        ("{site}/{part}/{id}.png", "train", "test"),
        ("data/{site}/2024/{part}/x/{id}.png", "Training", "Hold-out"),
        ("images/{part}/{id}.png", "train", "test_{site}"),
        ("images/{site}/{part}{id}.png", "", "test/"),
        ("{part}/{id}.png", "{site}_train", "{site}_test"),
        ("images/{part}_{id}.png", "train", "test"),
        ("images/{id}{part}.png", "", "_test"),
    ],
)
@pytest.mark.parametrize("has_directories", [False, True])
def test_directory_levels_and_file_names_are_followed(tmp_path, template, train, test, has_directories):
    sites = ["internal", "external"] * 6 if "_{site}" in test else ["north", "south"] * 6
    names = [
        template.format(site=site, id=id, part=(train if row < 9 else test).format(site=site))
        for row, (id, site) in enumerate(zip(IDS, sites, strict=True))
    ]
    ids = names if has_directories else [name.rpartition("/")[2] for name in names]
    write_columns(write_images(tmp_path, names) / "labels.csv", image=ids, label=LABEL_SETS)
    assert get_test_ids(tmp_path) == ids[9:]
    assert pk.load_samples(tmp_path).files == [str(tmp_path / name) for name in names]


@pytest.mark.parametrize("template", ["{}/labels.csv", "wide-field-{0}/wide-field-{0}.csv", "images/{}/_classes.csv"])
def test_table_inside_each_split_directory_is_read(tmp_path, template):
    for part, ids in zip(["training", "validation", "test"], PARTS, strict=True):
        directory = write_images((tmp_path / template.format(part)).parent, [f"Images/{id}/{id}.jpg" for id in ids])
        paths = [f"{directory.name}\\{id}\\{id}.jpg" for id in ids]
        write_columns(tmp_path / template.format(part), image_id=ids, image_path=paths, label=LABEL_SETS[: len(ids)])
    samples = pk.load_samples(tmp_path)
    assert (samples.ids, samples.folds.tolist(), samples.left_out) == (IDS, MARKS, ("the columns 'image_path'",))


def test_table_of_patients_gives_their_split(tmp_path):
    write_unsplit_dataset(tmp_path, proband=[row // 3 for row in range(12)])
    write_columns(tmp_path / "people.csv", proband=range(4), cohort=["train", "train", "val", "test"])
    assert pk.load_samples(tmp_path).folds.tolist() == MARKS


def test_directories_that_are_all_named_test_are_not_a_split(tmp_path):
    write_images(tmp_path, [f"test{row // 2}/{id}.png" for row, id in enumerate(IDS)])
    write_columns(tmp_path / "train.csv", id=IDS, label=LABEL_SETS)
    samples = pk.load_samples(tmp_path)
    assert (samples.files[2], samples.folds) == (str(tmp_path / "test1/s02.png"), None)


def test_class_named_test_is_not_a_split(tmp_path):
    labels = ["control", "test"] * 6
    write_images(tmp_path, [f"images/{label}/{label}_{row}.png" for row, label in enumerate(labels)])
    write_columns(tmp_path / "labels.csv", id=[f"{label}_{row}" for row, label in enumerate(labels)], label=labels)
    assert pk.load_samples(tmp_path, task="multilabel").folds is None


@pytest.mark.parametrize("name", ["val_list.txt", "my_val_rows.txt"])
@pytest.mark.parametrize(
    "text", ["s03.png 1\ns04.png 0\n", "image,label\ns03,a\ns04,b\n", "s03, s04", "images/S03\ns04"]
)
def test_valid_ids_reads_every_form_of_list(tmp_path, name, text):
    (write_unsplit_dataset(tmp_path) / name).write_text(text)
    samples = load_training_samples(tmp_path, {"valid_ids": name})
    splits = make_splits(load_dataset(samples, 16, cache="none", duplicates=False), valid_ids=name)
    assert (splits.get_row_indices(0)[1].tolist(), samples.left_out) == ([3, 4], ())


@pytest.mark.parametrize("name", ["test_idx.npy", "splits.json"])
def test_a_split_of_row_numbers_is_refused(own_eyes, name):
    if name.endswith("npy"):
        np.save(own_eyes / name, np.arange(8))
        shutil.rmtree(own_eyes / "test_images")  # Otherwise the list may be that directory's
        (own_eyes / "test_labels.csv").unlink()
    else:
        (own_eyes / name).write_text(json.dumps({"test": list(range(8)), "train": list(range(8, 96))}))
    with pytest.raises(pk.InputError, match=rf"(?s){name}.*`ignore`"):
        pk.load_samples(own_eyes)
    assert len(pk.load_samples(own_eyes, ignore=[name])) == 96
