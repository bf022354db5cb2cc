"""Label tables as people save them give the clean file's result, or a message with the cause."""

import random
import tracemalloc

import numpy as np
import openpyxl
import pandas as pd
import pytest
from data_builders import write_images
from helpers import TINY, write_image

import proteinkappa as pk
from proteinkappa.samples import tables

IDS = ["0709652336e2", "000123", "NA", "1e5", "é 1", "10_left"]
GRADES, SETS = ["0", "2", "1", "4", "0", "3"], ["0", "10 2", "9", "0 9 10", "2", "0"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("tables")
    for number, id in enumerate(IDS):
        write_image(
            root / f"train/{id}.png", np.random.default_rng(number).integers(255, size=(16, 16, 3), dtype=np.uint8)
        )
    return root


def load_text(root, text, **options):
    (root / "train.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return pk.load_samples(root, **options)


def format_table(labels, header="id,diagnosis"):
    return "\n".join([header, *map(",".join, zip(IDS, labels, strict=False))]) + "\n"


def apply_random_changes(rng, header, labels):
    """The table with a random mix of the changes that spreadsheets and people make."""

    def flip_coin():
        return rng.random() < 0.3

    separator = rng.choice(",;\t")
    rows = [[rng.choice([str, str.upper, str.title])(name) for name in header]]
    suffix, decimal = ".png" * flip_coin(), rng.choice(["", ".0", ",0", ".00E+00"])
    rows += [[id + suffix, label + decimal * (labels is GRADES)] for id, label in zip(IDS, labels, strict=True)]
    if flip_coin():
        rows = [row[::-1] for row in rows]
    if flip_coin():
        rows = [[str(number - 1) if number else "", *row] for number, row in enumerate(rows)]
    quote, pad, empty_cells = flip_coin(), " " * flip_coin(), [""] * rng.choice([0, 0, 1, 9])
    lines = [
        separator.join([f'"{cell}"' if quote or separator in cell else pad + cell + pad for cell in row] + empty_cells)
        for row in rows
    ]
    for _ in range(rng.choice([0, 0, 3])):
        lines.insert(rng.randrange(len(lines) + 1), rng.choice(["", "  ", separator]))
    if flip_coin():
        lines = [
            rng.choice(
                [
                    "Labels for March",
                    f"Export{separator}",
                    "# labels" + ", final" * (header[0] != "eye"),
                    f"sep={separator}",
                    f"Date{separator}2024-03-01",
                ]
            ),
            *lines,
        ]
    end = rng.choice(["\n", "\r\n", "\r"])
    return "\ufeff" * flip_coin() + end.join(lines) + end * flip_coin()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("header", "labels"), [(["id_code", "diagnosis"], GRADES), (["Id", "Target"], SETS), (["eye", "severity"], GRADES)]
)
def test_variants_give_the_clean_result(root, header, labels, seed):
    clean, rng = load_text(root, format_table(labels, ",".join(header))), random.Random(seed)
    assert clean.ids == IDS
    for _ in range(10):
        text = apply_random_changes(rng, header, labels)
        samples = load_text(root, text)
        assert (samples.files, samples.labels, samples.targets.tolist()) == (
            clean.files,
            clean.labels,
            clean.targets.tolist(),
        ), text


@pytest.mark.parametrize("seed", range(12))
def test_labels_round_trip(root, seed):
    rng = np.random.default_rng(seed)
    names = [
        ["0", "9", "10", "27"],
        ["True", "None", "golgi", "é"],
        ["Nuclear membrane", "Rods & rings", "Cytosol", "=x"],
    ][seed % 3]
    separator = rng.choice(["|", ";"] if seed % 3 == 2 else ["|", ";", " ", ","])
    sets = [names, *(rng.choice(names, rng.integers(1, 4), replace=False).tolist() for _ in IDS[1:])]
    samples = load_text(root, pd.DataFrame({"id": IDS, "label": map(separator.join, sets)}).to_csv(index=False))
    assert [set(cell.split(separator)) for cell in samples.labels.format_cells(samples.targets)] == list(map(set, sets))


def test_classes_sort_as_numbers_and_ignore_case(root):
    assert load_text(root, format_table(SETS)).labels.names == ("0", "2", "9", "10")
    assert load_text(root, format_table(["c10|c9", "c9", "C9", "c10", "c9", "c9"])).labels.names == ("c9", "c10")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (format_table([*GRADES[:5], ""]), r"train.csv, column 'diagnosis'(.|\n)*line 7 \(10_left\): ''"),
        (format_table([*SETS[:5], ""]), r"no label(.|\n)*line 7"),
        (format_table(["2.5x", *GRADES[1:]]), r"line 2 .*'2.5x'"),
        (format_table(["n/a", *GRADES[1:]]), r"line 2 .*'n/a'"),
        (format_table(["n/a", *SETS[1:]]), r"line 2 .*'n/a'"),
        (format_table(["1 2", *GRADES[1:]]), r"line 2 .*'1 2'"),
        ("\n\n" + format_table(GRADES) + "000123.png,1\n", r"repeated(.|\n)*line 5(.|\n)*line 10"),
        (format_table(GRADES) + ",1\n", "id is empty"),
        (format_table([*SETS[:5], "0,2"]), r"more cells than the header(.|\n)*line 7"),
        (format_table(GRADES, "id,id"), "more than one column"),
        (format_table([f"{grade},1" for grade in GRADES], "name,retinopathy,edema "), "'retinopathy', 'edema'"),
        (format_table(["mild", "severe"] * 3), "ordered grades or classes"),
        (format_table(["0", "1", "2", "3", "4", "99999"]), "'99999' a grade"),
        ("", "is empty"),
        ("id,label\n", "no rows"),
        (",,\n,,\n", "no rows"),
        (format_table(['"1', *GRADES[1:]]), "not a well-formed table"),
        ("id," + ",".join(map(str, range(3000))) + "\n", "over the limit"),
    ],
)
def test_invalid_table_raises_with_the_cause(root, text, message):
    with pytest.raises(pk.InputError, match=message):
        load_text(root, text)


def test_table_over_the_limits_raises_before_parsing(tmp_path):
    (tmp_path / "long.csv").write_text("a,1\n" * (tables.MAX_ROWS + 2))
    with (tmp_path / "large.csv").open("wb") as file:
        file.truncate(tables.MAX_TABLE_BYTES + 1)
    for name in ("long.csv", "large.csv"):
        with pytest.raises(pk.InputError, match="over the limit"):
            tables.read_table(tmp_path / name)


def test_empty_cells_can_be_allowed(root):
    samples = load_text(root, format_table([*SETS[:5], ""]), allow_empty=True)
    assert not samples.targets[5].any()
    assert not samples.labels.at_least_one


def test_a_dataframe_may_hold_numbers_and_lists(root):
    clean = load_text(root, format_table(SETS))
    frame = pd.DataFrame(
        {"id": IDS, "label": [list(map(int, cell.split())) for cell in SETS]}, index=[5, 5, 3, 2, 1, 0]
    )
    for source in (frame, frame.set_index("id")):
        np.testing.assert_array_equal(pk.load_samples(source, images=root / "train").targets, clean.targets)


@pytest.mark.parametrize(
    ("names", "options"),
    [
        (["1", "2", "3", "4", "5"], {}),
        (["0", "1", "1", "4", "4"], {}),
        (["0", "10", "20", "30", "40"], {}),
        (["none", "mild", "bad", "worse", "worst"], {"grades": ["none", "mild", "bad", "worse", "worst"]}),
    ],
)
def test_submission_uses_the_table_grade_names(own_eyes, tmp_path, names, options):
    frame = pd.read_csv(own_eyes / "train.csv")
    frame.assign(diagnosis=np.array(names)[frame.diagnosis]).to_csv(own_eyes / "train.csv", index=False)
    run = pk.train(own_eyes, tmp_path / "run", epochs=1, valid_share=0.4, **TINY, **options)
    assert set(pd.read_csv(run.path / "submission.csv", dtype=str).diagnosis) <= set(names)
    predictor = run.predictor
    assert set(predictor.labels.decode(predictor.rule.predict([-9, *predictor.rule.values]))) == set(names)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["Vésicule", "€5", "µm°"])
def test_excel_encodings_give_the_same_text(root, encoding, name):
    samples = load_text(root, format_table([name, f"{name}|z"] * 3).encode(encoding))
    assert (samples.ids, set(samples.labels.names)) == (IDS, {name, "z"})


def test_workbook_beside_subdirectories_is_the_label_table(tmp_path):
    write_images(tmp_path, ["plate1/007.png", "plate1/12.png", "plate2/13.png"])
    with pd.ExcelWriter(tmp_path / "labels.xlsx") as writer:
        pd.DataFrame({"note": ["Graded in March"]}).to_excel(writer, sheet_name="About", index=False)
        pd.DataFrame({"scan": [7, 12, 13], "KL": [2, 0, 1.0]}).to_excel(writer, startrow=2, startcol=1, index=False)
    samples = pk.load_samples(tmp_path)
    assert (samples.files[0], samples.targets.tolist()) == (str(tmp_path / "plate1/007.png"), [2, 0, 1])
    assert samples.left_out == ("sheet 'About' of labels.xlsx",)
    for name, message in [
        ("labels.xlsx", "cannot be read as an Excel workbook"),
        ("labels.xls", "xls is not supported"),
    ]:
        (tmp_path / "labels.xlsx").unlink()
        (tmp_path / name).write_text("corrupt")
        with pytest.raises(pk.InputError, match=message):
            pk.load_samples(tmp_path)


@pytest.mark.parametrize(
    ("before", "separator", "after"),
    [
        ("", ",", ""),
        ("", " ", ""),
        ("name grade\n", " ", ""),
        ("Grades\n", ",", "# exported\n"),
        ("Study,Knee OA\nReader,Smith\nscan,KL\n", ",", ""),
        ("id;grade\n", ";", ";\nTotal;9\nMean;1,8\n"),
    ],
)
def test_titles_totals_and_missing_headers_are_handled(root, before, separator, after):
    rows = [(id, grade) for id, grade in zip(IDS, GRADES, strict=True) if " " not in id]
    samples = load_text(root, before + "".join(separator.join(row) + "\n" for row in rows) + after, task="ordinal")
    assert list(zip(samples.ids, samples.labels.format_cells(samples.targets), strict=True)) == rows


@pytest.mark.parametrize("header", ["", "scan,KL\n"])
def test_first_row_with_a_missing_image_is_not_the_header(root, header):
    samples = load_text(root, header + "absent,3\n" + format_table(GRADES).partition("\n")[2], task="ordinal")
    assert samples.ids == ["absent", *IDS]


def test_rows_of_punctuation_and_metadata_columns_are_ignored(root):
    lines = ["```csv", "id,a,b,Sex,Remarks", "---,---,-", *(f"{id},1,0,1,seen" for id in IDS), "```"]
    samples = load_text(root, "\n".join(lines))
    assert (samples.ids, samples.labels.names) == (IDS, ("a", "b"))
    assert samples.left_out == ("the columns 'Sex', 'Remarks'",)


def test_tab_in_one_id_does_not_change_the_separator(root):
    assert load_text(root, format_table(GRADES).replace("NA,", "NA\tcopy,")).ids[2] == "NA\tcopy"


def write_workbook(root, **sheets):
    """Write `labels.xlsx` with a sheet of image numbers per keyword, and 40 images. Return the workbook."""
    write_images(root, [f"images/img{row:02}.png" for row in range(40)])
    book = openpyxl.Workbook()
    book.remove(book.active)
    for index, (name, rows) in enumerate(sheets.items()):
        sheet = book.create_sheet(name)
        for row in [("image", "grade"), *((f"img{row:02}", (row + index) % 4) for row in rows)]:
            sheet.append(row)
    book.save(root / "labels.xlsx")
    return book


@pytest.mark.parametrize("state", ["hidden", "veryHidden"])
def test_hidden_sheet_is_not_read(tmp_path, state):
    book = write_workbook(tmp_path, final=range(30), draft=range(40))
    book["draft"].sheet_state = state
    book.save(tmp_path / "labels.xlsx")
    assert pk.load_samples(tmp_path).targets.tolist() == [row % 4 for row in range(30)]


@pytest.mark.parametrize("names", [("train", "test"), ("Training set", "Hold-out"), ("grades", "Test")])
def test_sheets_named_for_parts_are_followed(tmp_path, names):
    write_workbook(tmp_path, **{names[1]: range(10, 40), names[0]: range(10)})
    for data in (tmp_path, tmp_path / "labels.xlsx"):
        assert pk.load_samples(data).folds.tolist() == ["train"] * 10 + ["test"] * 30


def test_two_sheets_of_labels_need_an_option(tmp_path):
    write_workbook(tmp_path, smith=range(30), jones=range(40))
    with pytest.raises(pk.InputError, match=r"'smith'.*'jones'.*`ignore`"):
        pk.load_samples(tmp_path)
    assert len(pk.load_samples(tmp_path, ignore=["jones"])) == 30


def test_merged_cells_apply_to_all_their_rows(tmp_path):
    sheet = (book := write_workbook(tmp_path, labels=range(40))).active
    sheet["C1"] = "proband"
    for line in range(2, 42, 4):
        sheet.cell(line, 3, 100 + line)
        sheet.merge_cells(f"C{line}:C{line + 3}")
    book.save(tmp_path / "labels.xlsx")
    assert pk.load_samples(tmp_path).groups.tolist() == [str(102 + row // 4 * 4) for row in range(40)]
    pd.read_excel(tmp_path / "labels.xlsx").rename(columns={"proband": "patient"}).to_csv(tmp_path / "labels.csv")
    assert pk.load_samples(tmp_path, table="labels.csv").groups[-4:].tolist() == ["138"] * 4


def test_stray_cell_of_a_workbook_is_refused_in_little_memory(tmp_path):
    (book := write_workbook(tmp_path, labels=range(40))).active["XFD20000"] = " "
    book.save(tmp_path / "labels.xlsx")
    tracemalloc.start()
    try:
        with pytest.raises(pk.InputError, match="over the limit"):
            pk.load_samples(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_other_tables_beside_class_directories(tmp_path):
    write_images(tmp_path, ["0/a.png", "1/b.png"])
    (tmp_path / "labels.txt").write_text("No DR\nMild DR\n")
    assert pk.load_samples(tmp_path).targets.tolist() == [0, 1]
    pd.DataFrame({"camera": ["Topcon"]}).to_excel(tmp_path / "metadata.xlsx")
    (tmp_path / "list.txt").write_text("a.png 1\nb.png 0\n")
    assert pk.load_samples(tmp_path, table="list.txt").targets.tolist() == [1, 0]
    assert pk.load_samples(tmp_path, table=False).targets.tolist() == [0, 1]
