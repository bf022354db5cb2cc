"""However known patients and test rows are spelled and laid out, none leaks, and plain metadata needs no option."""

import json
import random
import string

import pandas as pd
import pytest
from data_builders import write_images

import proteinkappa as pk

PART_NAMES = [("train", "test"), ("Training", "Testing"), ("train_set", "holdout"), ("TRAIN", "test_external")]


def create_word(rng):
    """Return a name that means nothing."""
    return rng.choice("bgjkqz") + "".join(rng.choices(string.ascii_lowercase, k=rng.randint(4, 7)))


def create_rows(rng):
    """Return a row per image, with its patient's number and name, its grade, and whether it is a test row."""
    template = rng.choice(["P{:03}", "{}", "10{:03}", create_word(rng) + "{}", create_word(rng) + "-{:04}", "{:x}q"])
    agreement, rows = rng.choice([0, 0.6, 1]), []
    for patient, number in enumerate(rng.sample(range(1, 900), rng.randint(28, 44))):
        for index in range(rng.randint(2, 4)):
            grade = patient % 4 if rng.random() < agreement else rng.randrange(4)
            rows.append((patient, template.format(number), index, grade, patient % 5 == 0))
    return pd.DataFrame(rows, columns=["patient", "name", "index", "grade", "is_test"])


def create_metadata(rng, rows):
    """Return some ordinary columns, which describe the patient or the image."""

    def draw_by_row(values):
        return rng.choices(values, k=len(rows))

    def draw_by_patient(values):
        return rows.patient.map(dict(enumerate(draw_by_row(values))))

    columns = {
        rng.choice(["sex", "Gender", create_word(rng)]): draw_by_patient("FM"),
        rng.choice(["age", "Patient Age", create_word(rng)]): draw_by_patient(range(20, 90)),
        rng.choice(["site", "hospital_id", create_word(rng)]): draw_by_patient(["Leeds", "York", "Hull"]),
        rng.choice(["camera", create_word(rng)]): draw_by_row(["Topcon", "Canon", "Zeiss"]),
        rng.choice(["date", "test_date"]): draw_by_row([f"2024-03-{day:02}" for day in range(1, 29)]),
        "exposure": [round(rng.uniform(1, 9), 4) for _ in rows.index],
        "width": draw_by_row([640, 1024, 2048]),
        "notes": draw_by_row(["", "", "blurred", "repeat the eye test"]),
    }
    return pd.DataFrame({name: columns[name] for name in rng.sample(list(columns), rng.randint(0, 6))}, rows.index)


def add_patients(rng, root, rows, table):
    """Put the patients in the ids, in a directory level, in a column or in another table. Return each row's path."""
    method, separator = rng.choice(["id", "directory", "column", "table"]), rng.choice("_- .")
    paths = pd.Series([f"{create_word(rng)}{row}" for row in rows.index])
    if method == "id":
        start, counter = rng.choice(["", f"{create_word(rng)}{separator}"]), rng.choice(["", "visit", "cell", "x"])
        paths = start + rows.name + separator + counter + rows["index"].astype(str)
    elif method == "directory":
        paths = rows.name + "/" + paths
    elif method == "column":
        table[create_word(rng)] = rows.name
    table.insert(0, rng.choice(["image", "id", "File name", create_word(rng)]), paths.str.rpartition("/")[2])
    if method == "table":
        other = pd.DataFrame({create_word(rng): table.iloc[:, 0] + ".png", create_word(rng): rows.name})
        other[::-1].to_csv(root / f"{create_word(rng)}.csv", index=False)
    return paths


def add_split(rng, root, rows, table, paths):
    """Mark the test rows by a column, a directory level or a list, or not at all. Return the paths and those rows."""
    method, (train, test) = rng.choice(["none", "values", "flags", "directory", "list", "json"]), rng.choice(PART_NAMES)
    parts, ids = rows.is_test.map({False: train, True: test}), table.iloc[:, 0]
    if method == "values":
        table[create_word(rng)] = parts
    elif method == "flags":
        table[f"in {test}"] = rows.is_test.map(
            dict(zip([False, True], rng.choice(["01", "NY", ["", "x"]]), strict=True))
        )
    elif method == "directory":
        paths = rng.choice(["", "north/", f"{create_word(rng)}/2024/"]) + parts + "/" + paths
    elif method == "list":
        path = root / rng.choice(["", create_word(rng)]) / f"{test}{rng.choice(['', '_fold1', '_ids', '2'])}.txt"
        path.parent.mkdir(exist_ok=True)
        path.write_text("\n".join(ids[rows.is_test] + rng.choice(["", ".png", ".png 1"])))
    elif method == "json":
        (root / "splits.json").write_text(json.dumps({name: list(ids[parts == name]) for name in (train, test)}))
    return paths, rows.is_test & (method != "none")


@pytest.mark.parametrize("seed", range(40))
def test_patients_and_test_rows_never_leak(tmp_path, seed):
    rng = random.Random(seed)
    rows = create_rows(rng)
    table = create_metadata(rng, rows).assign(**{rng.choice(["grade", "Severity", "kl_grade"]): rows.grade})
    paths, is_test = add_split(rng, tmp_path, rows, table, add_patients(rng, tmp_path, rows, table))
    write_images(tmp_path / rng.choice(["images", create_word(rng)]), paths + ".png")
    order = rng.sample(range(len(rows)), len(rows)) if rng.random() < 0.5 else rows.index
    table.loc[order, rng.sample(list(table), table.shape[1])].to_csv(tmp_path / "labels.csv", index=False)

    loaded = pk.load_samples(tmp_path, image_kind="fundus").to_frame().set_axis(order).sort_index()
    assert loaded.label.tolist() == rows.grade.tolist()
    assert (loaded.split == "test").tolist() == is_test.tolist()
    assert loaded.group.ne("").all()
    assert loaded.group.groupby(rows.patient).nunique().max() == 1
    assert loaded.group.value_counts(normalize=True).max() < 0.25
