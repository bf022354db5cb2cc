"""Every layout gives each id its own files, and what is not used is reported."""

import json
import os
import re
import uuid
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
import tifffile
from data_builders import IDS, LABEL_SETS, encode_image, get_relative_names, write_columns, write_dataset, write_images

import proteinkappa as pk
from proteinkappa.datasets.image_specs import create_image_spec
from proteinkappa.samples.layouts import Layout
from proteinkappa.samples.unlabelled import as_unlabelled, find_test_set

LAYOUTS = [  # The file name, the channels, and a pattern
    ("{channel}_{id}.tif", ["DAPI", "GFP"], "{channel}_{id}.tif"),
    ("{channel}{id}.tif", ["w1", "w2"], "{channel}{id}"),
    ("{id}{channel}.TIF", ["d0", "d1"], "{id}{channel}.tif"),
    ("{id}_{channel}{guid}.tif", ["w1", "w2"], "{id}_{channel}*.tif"),
    ("{channel}/{id}.png", ["DAPI", "GFP"], "{channel}/{id}.*"),
    ("{id}/img_{channel}_{guid}.tif", ["DAPI", "GFP"], "{id}/img_{channel}_*.tif"),
    ("{id}/{id}-{channel}sk1fk1.ome.tif", ["ch1", "ch2"], "{id}/{id}-{channel}sk1fk1.tif"),
]


def format_names(template, ids, channels):
    return [
        [
            template.format(id=id, channel=channel, guid=uuid.uuid5(uuid.NAMESPACE_OID, id + channel))
            for channel in channels
        ]
        for id in ids
    ]


@pytest.mark.parametrize(("template", "channels", "pattern"), LAYOUTS)
def test_pattern_or_channels_find_training_and_test_files(tmp_path, template, channels, pattern):
    expected, expected_test = format_names(template, IDS, channels), format_names(template, ["t1", "t2"], channels)
    write_images(tmp_path / "train", np.ravel(expected))
    write_images(tmp_path / "test", np.ravel(expected_test))
    write_columns(tmp_path / "train.csv", id=IDS, label=LABEL_SETS)
    for options in ({"file_pattern": pattern}, {"channels": channels}):
        samples = pk.load_samples(tmp_path, **options)
        assert [get_relative_names(files, tmp_path / "train") for files in samples.files] == expected
        layout = Layout(**json.loads(json.dumps(asdict(samples.layout))))
        test_paths = [tmp_path / "test" / name for name in np.ravel(expected_test)]
        for test in (
            find_test_set(samples),
            as_unlabelled(tmp_path / "test", layout),
            as_unlabelled(test_paths, layout),
        ):
            assert [get_relative_names(files, tmp_path / "test") for files in test.sources] == expected_test
            assert [id[-2:] for id in test.ids] == ["t1", "t2"]


@pytest.mark.parametrize(("template", "channels", "_"), LAYOUTS)
def test_error_suggests_a_pattern_that_works(tmp_path, template, channels, _):
    expected, options = format_names(template, IDS, channels), {}
    write_images(tmp_path / "train", np.ravel(expected))
    write_columns(tmp_path / "train.csv", id=IDS, label=LABEL_SETS)
    try:
        pk.load_samples(tmp_path)
    except pk.InputError as error:
        options["file_pattern"] = re.search("--file-pattern '(.*?)'", str(error))[1]
    assert [
        get_relative_names(files, tmp_path / "train") for files in pk.load_samples(tmp_path, **options).files
    ] == expected


@pytest.mark.parametrize(("template", "channels", "pattern"), LAYOUTS)
def test_class_directories_of_channel_files(tmp_path, template, channels, pattern):
    write_images(tmp_path / "Plasma membrane", np.ravel(format_names(template, IDS[:4], channels)))
    write_images(tmp_path / "nucleus", np.ravel(format_names(template, IDS[4:8], channels)))
    is_conventional = template != "{channel}{id}.tif"
    for options in [{"file_pattern": pattern}, {"channels": channels}] + [{}] * is_conventional:
        samples = pk.load_samples(tmp_path, **options)
        assert all(name in file for files in samples.files for name, file in zip(channels, files, strict=True))
        assert samples.labels.format_cells(samples.targets) == ["Plasma membrane"] * 4 + ["nucleus"] * 4


def test_unknown_endings_in_class_directories_need_an_option(tmp_path):
    write_images(
        tmp_path, [f"{label}/{label}{id}_{end}.tif" for label in "xy" for id in "abc" for end in ("actin", "dna")]
    )
    with pytest.raises(pk.InputError, match=r"`channels`.*`file_pattern`"):
        pk.load_samples(tmp_path)
    assert len(pk.load_samples(tmp_path, channels=["dna", "actin"])) == 6
    assert len(pk.load_samples(tmp_path, file_pattern="{id}")) == 12


@pytest.mark.parametrize(
    ("ending", "kind"),
    [("Overlay", "colour"), ("all", "colour"), ("w1_thumb", "small"), ("lowres", "small"), ("mask", "grey")],
)
def test_derived_files_are_left_out_and_reported(tmp_path, ending, kind):
    write_dataset(tmp_path, ["{id}_w1.tif", "{id}_w2.tif"])
    write_images(tmp_path / "train", [f"{id}_{ending}.tif" for id in IDS], kind)
    samples = pk.load_samples(tmp_path)
    assert samples.channels == ("w1", "w2")
    assert f"12 images in 'train' ('s00_{ending}.tif'" in samples.describe()[-1]


@pytest.mark.parametrize(
    "templates",
    [["{id}.jpg", "{id}_mask.png"], ["{id}_image.jpg", "{id}_mask.png"], ["images/{id}.jpg", "masks/{id}.png"]],
)
def test_photograph_beside_its_mask_is_one_file(tmp_path, templates):
    samples = pk.load_samples(write_dataset(tmp_path, templates, "colour"))
    assert get_relative_names(samples.files[0], tmp_path / "train") == [templates[0].format(id="s00")]
    assert create_image_spec(samples, 32).n_channels == 3


@pytest.mark.parametrize(
    ("endings", "kind"),
    [(["s1_w1", "s1_w2", "s2_w1", "s2_w2"], "grey"), (["left", "right"], "grey"), (["macula", "disc"], "colour")],
)
def test_sites_and_photographs_are_not_channels(tmp_path, endings, kind):
    write_dataset(tmp_path, [f"{{id}}_{ending}.png" for ending in endings], kind)
    with pytest.raises(pk.InputError, match=r"not channels.*`file_pattern`"):
        pk.load_samples(tmp_path)


@pytest.mark.parametrize("template", ["{id}_{channel}.tif", "{guid}.tif"])
def test_one_path_column_per_channel(tmp_path, template):
    names = np.array(format_names(template, IDS, ["D", "F", "R", "mask"]))
    write_images(tmp_path / "train/plate", names.ravel())
    columns = {f"Image_FileName_{name}": names[:, index] for index, name in enumerate(["DNA", "Actin", "Mito", "Mask"])}
    write_columns(tmp_path / "train.csv", **columns, Image_PathName_DNA="C:\\data\\plate", label=LABEL_SETS)
    samples = pk.load_samples(tmp_path)
    assert [get_relative_names(files, tmp_path / "train/plate") for files in samples.files] == names[:, :3].tolist()
    assert as_unlabelled(tmp_path / "train.csv", samples.layout).sources == samples.files
    assert pk.load_samples(tmp_path, channels=["Mito", "DNA"]).files[0] == samples.files[0][::-2]
    assert (
        pk.load_samples(tmp_path, id_column="Image_FileName_Actin", task="multilabel").files[0] == samples.files[0][1]
    )


@pytest.mark.parametrize(
    ("template", "parts", "expected"),
    [
        ("{part}/{grade}", ["train", "val", "test"], ["train", "valid", "test"]),
        ("{part}/{grade}", ["Training", "Testing"], ["train", "test"]),
        ("dataset/{part}/images/{grade}", ["TRAIN", "Validation"], ["train", "valid"]),
        ("{grade}/{part}", ["train", "valid", "test"], ["train", "valid", "test"]),
    ],
)
def test_split_directories_mark_their_rows(tmp_path, template, parts, expected):
    names = {
        f"{template.format(part=part, grade=grade)}/a.png": (mark, grade)
        for part, mark in zip(parts, expected, strict=True)
        for grade in range(3)
    }
    samples = pk.load_samples(write_images(tmp_path, names), task="ordinal")
    rows = zip(samples.files, samples.folds, samples.targets, strict=True)
    assert {get_relative_names(file, tmp_path)[0]: (mark, grade) for file, mark, grade in rows} == names
    assert len(set(samples.ids)) == len(names)
    assert find_test_set(samples) is None


def test_one_table_spans_split_directories(tmp_path):
    write_images(tmp_path, ["images/train/a.png", "images/train/b.png", "images/val/c.png", "images/test/d.png"])
    write_columns(tmp_path / "labels.csv", id=list("abcd"), grade=[0, 1, 0, 1])
    assert pk.load_samples(tmp_path).folds.tolist() == ["train", "train", "valid", "test"]


def test_table_per_part_with_repeated_names(tmp_path):
    for part, grades in {"train": [0, 1], "valid": [1, 2], "test": [2, 0]}.items():
        write_images(tmp_path / part, ["1.jpg", "2.jpg"])
        (tmp_path / f"{part}.txt").write_text(f"1.jpg {grades[0]}\n2.jpg {grades[1]}\n")
    samples = pk.load_samples(tmp_path, task="ordinal")
    assert [get_relative_names(file, tmp_path)[0] for file in samples.files] == samples.ids
    assert (samples.folds[::2].tolist(), samples.targets.tolist()) == (["train", "valid", "test"], [0, 1, 1, 2, 2, 0])


def test_missing_training_image_is_not_taken_from_the_test_directory(tmp_path):
    write_images(write_dataset(tmp_path), ["test/s00.png"])
    (tmp_path / "train/s00.png").unlink()
    assert pk.load_samples(tmp_path).files[0] == str(tmp_path / "train/s00.png")


@pytest.mark.parametrize("parent", ["", "train/"])
@pytest.mark.parametrize("name", ["test", "train", "valid", "mask", "Mild DR"])
def test_any_directory_name_is_a_class(tmp_path, parent, name):
    write_images(tmp_path, [f"{parent}{each}/{id}.png" for each in (name, "control") for id in "ab"])
    samples = pk.load_samples(tmp_path, task="multilabel")
    assert sorted(samples.labels.format_cells(samples.targets)) == sorted([name, name, "control", "control"])
    assert (samples.folds, find_test_set(samples)) == (None, None)


def test_masks_in_class_directories_are_not_samples(tmp_path):
    samples = pk.load_samples(write_images(tmp_path, ["0/a.png", "0/a_mask.png", "1/images/b.png", "1/masks/b.png"]))
    assert [get_relative_names(file, tmp_path)[0] for file in samples.files] == ["0/a.png", "1/images/b.png"]
    assert samples.left_out[0].startswith("2 images")


@pytest.mark.parametrize("template", ["a/b/c/d/e/f/{id}.png", "{id}.ome.tif", "test/{id}.png"])
def test_id_finds_a_nested_or_ome_file(tmp_path, template):
    samples = pk.load_samples(write_dataset(tmp_path, [template]))
    assert (get_relative_names(samples.files[3], tmp_path / "train"), samples.left_out) == (
        [template.format(id="s03")],
        (),
    )


def test_ids_with_directories_select_among_equal_names(tmp_path):
    names = [f"p{patient}/{side}.png" for patient in range(6) for side in ("left", "right")]
    write_images(tmp_path / "train", names)
    for ids in (names, [f"train/{name}" for name in names], [f"D:\\old\\{name}".replace("/", "\\") for name in names]):
        write_columns(tmp_path / "train.csv", id=ids, grade=[0, 1, 2] * 4)
        assert [get_relative_names(file, tmp_path / "train")[0] for file in pk.load_samples(tmp_path).files] == names


def test_npy_is_read_and_other_formats_are_named(tmp_path):
    write_dataset(tmp_path, ["{id}.czi"])
    with pytest.raises(pk.InputError, match=r"CZI.*convert"):
        pk.load_samples(tmp_path)
    for id in IDS:
        np.save(tmp_path / f"train/{id}.npy", np.ones((5, 16, 16), np.uint16))
    samples = pk.load_samples(tmp_path)
    assert create_image_spec(samples, 16).n_channels == 5
    assert samples.left_out[0].startswith("12 other files")


def test_channels_name_the_pages_of_one_file_and_z_projection_is_passed_on(tmp_path):
    pages = np.arange(12, dtype=np.uint8)[:, None, None].repeat(16, 1).repeat(16, 2)
    write_dataset(tmp_path, ["{id}.tif"])
    for id in IDS:
        tifffile.imwrite(tmp_path / f"train/{id}.tif", pages)
    for options, expected in [
        ({"channels": [f"m{index}" for index in range(12)]}, range(12)),
        ({"z_projection": "max"}, [11]),
    ]:
        samples = pk.load_samples(tmp_path, **options)
        assert create_image_spec(samples, 16).load(samples.files[0]).planes[:, 0, 0].tolist() == list(expected)


def test_latin_1_names_and_escape_codes_stay_text(tmp_path):
    write_images(tmp_path, [os.fsdecode(b"0/caf\xe9.png"), "1/\x1b[2Jb.png", "\x1b[31m.png"])
    samples = pk.load_samples(tmp_path)
    assert samples.ids == ["café", "\x1b[2Jb"]
    assert all(map(os.path.isfile, samples.files))
    assert "\x1b" not in "".join(samples.describe())


def test_everything_unused_is_reported(tmp_path):
    write_dataset(tmp_path, label=LABEL_SETS, note=["x"] * 12)
    write_images(tmp_path, ["train/stray.png", "val/a.png", "external/b.png", "test/c.png"])
    (tmp_path / "notes.md").touch()
    assert pk.load_samples(tmp_path).left_out == (
        "the columns 'note'",
        "1 image in 'train' ('stray.png')",
        "1 image in 'val' ('a.png')",
        "'external/', 'notes.md'",
    )


def test_collections_and_label_files_give_one_sample_per_image(tmp_path):
    from fastcore.foundation import L

    write_dataset(tmp_path, kind="colour")
    paths = sorted((tmp_path / "train").iterdir())[:3]
    frame = pd.DataFrame({"path": list(map(str, paths))})
    for data in [
        L(paths),
        iter(paths),
        np.array(paths),
        frame.path.to_numpy(str),
        frame.path,
        frame,
        f"{tmp_path}/train/s0[012]*",
    ]:
        images = as_unlabelled(data)
        assert (images.ids, images.sources) == (IDS[:3], list(map(str, paths)))
    assert as_unlabelled(tmp_path / "train.csv").sources == as_unlabelled(pk.load_samples(tmp_path)).sources
    assert as_unlabelled(pd.DataFrame({"id": ["s02"]}), test_images=tmp_path / "train").sources == [str(paths[2])]
    with paths[0].open("rb") as file:
        assert as_unlabelled(file).sources == as_unlabelled(encode_image("colour")).sources == [encode_image("colour")]
    assert len(as_unlabelled(np.zeros((3, 8, 8, 3), np.uint8)).ids) == 3


def test_channel_directories_above_class_directories(tmp_path):
    write_images(tmp_path / "train", [f"{channel}/{label}/a.tif" for channel in ("DAPI", "GFP") for label in "xy"])
    for options in ({}, {"channels": ["DAPI", "GFP"]}, {"file_pattern": "train/{channel}/*/{id}.tif"}):
        samples = pk.load_samples(tmp_path, **options)
        assert samples.labels.format_cells(samples.targets) == ["x", "y"]
        assert get_relative_names(samples.files[1], tmp_path / "train") == ["DAPI/y/a.tif", "GFP/y/a.tif"]


def test_varying_numbers_of_files_are_not_channels(tmp_path):
    write_images(write_dataset(tmp_path, ["{id}_1.png", "{id}_2.png"]), ["train/s00_3.png"])
    with pytest.raises(pk.InputError, match=r"'1', '2', '3'.*not channels"):
        pk.load_samples(tmp_path)


@pytest.mark.parametrize("stains", [("1_DAPI", "2_GFP"), ("actin", "phase contrast")])
def test_several_sites_of_each_stain_are_not_channels(tmp_path, stains):
    endings = [f"01_{stain}_{site}" for stain in stains for site in (1, 2)]
    with pytest.raises(pk.InputError, match=r"not channels.*`channels`"):
        pk.load_samples(write_dataset(tmp_path, [f"{{id}}_{ending}.png" for ending in endings]))
    assert pk.load_samples(tmp_path, channels=endings).channels == tuple(endings)


def test_reduced_copy_of_each_stain_is_left_out(tmp_path):
    write_dataset(tmp_path, ["{id}_DAPI.tif", "{id}_GFP.tif"])
    write_images(tmp_path / "train", [f"{id}_{stain}_lowres.tif" for id in IDS for stain in ("DAPI", "GFP")], "small")
    assert pk.load_samples(tmp_path).channels == ("dapi", "gfp")
