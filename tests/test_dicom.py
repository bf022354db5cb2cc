"""DICOM files, and the other pixel formats whose meaning is in their metadata."""

import cv2
import matplotlib
import numpy as np
import pandas as pd
import pydicom
import pytest
import tifffile
from helpers import TINY, snapshot
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

import proteinkappa as pk


def create_texture(seed, channel_count=1):
    coarse = np.random.default_rng(seed).random((8, 8, channel_count))
    return cv2.resize(coarse, (32, 32)).reshape(32, 32, channel_count)


def write_dicom(path, pixels, interpretation="MONOCHROME2", bit_count=12, frame=None, syntax=None, **tags):
    dataset = pydicom.Dataset()
    dataset.set_pixel_data(pixels, interpretation, bit_count)
    dataset.update({"SOPClassUID": uid.SecondaryCaptureImageStorage, **tags})
    if frame:
        dataset.PixelData, dataset.file_meta.TransferSyntaxUID = encapsulate([frame]), syntax
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def create_lookup_table():
    table = pydicom.Dataset()
    table.update({"LUTDescriptor": [3, 1000, 16]})
    table.add_new("LUTData", "US", [0, 13107, 65535])
    return [table]


@pytest.mark.parametrize(
    ("stored", "tags", "expected"),
    [
        (np.uint16([0, 819, 4095]), {}, [0, 0.2, 1]),
        (np.uint16([0, 819, 4095]), {"interpretation": "MONOCHROME1"}, [1, 0.8, 0]),
        (np.int16([-2048, 0, 2047]), {}, [0, 0.5, 1]),
        (
            np.uint16([0, 550, 900]),
            {"RescaleSlope": 2, "RescaleIntercept": -1000, "WindowCenter": [200, 9]},
            [0, 0.25, 1],
        ),
        (np.uint16([0, 100, 300]), {"WindowCenter": [100, 9]}, [0.25, 0.5, 1]),
        (np.uint16([0, 1001, 4000]), {"VOILUTSequence": create_lookup_table()}, [0, 0.2, 1]),
    ],
)
def test_grey_values_are_those_that_a_viewer_shows(tmp_path, stored, tags, expected):
    window = {"WindowWidth": [400, 2]} if "WindowCenter" in tags else {}
    path = write_dicom(tmp_path / "IM0001", stored[None], **tags, **window)
    for source in (path, path.read_bytes()):
        np.testing.assert_allclose(pk.read_image(source)[0, 0], expected, atol=3e-3)


@pytest.mark.parametrize(
    ("suffix", "interpretation", "syntax"),
    [(".jpg", "YBR_FULL", uid.JPEGBaseline8Bit), (".j2k", "RGB", uid.JPEG2000Lossless)],
)
def test_a_compressed_colour_export_is_rgb(tmp_path, suffix, interpretation, syntax):
    pixels = (create_texture(0, 3) * [250, 120, 40]).astype(np.uint8)
    Image.fromarray(pixels).save(frame := tmp_path / f"frame{suffix}", quality=100, subsampling=0)
    path = write_dicom(tmp_path / "a.dcm", pixels, interpretation, 8, frame.read_bytes(), syntax)
    np.testing.assert_allclose(pk.read_image(path, photo=True) * 255, pixels.transpose(2, 0, 1), atol=4)


def test_a_volume_a_missing_codec_and_a_truncated_file_are_named(tmp_path):
    pixels = np.zeros((8, 8), np.uint16)
    truncated = write_dicom(tmp_path / "c.dcm", pixels)
    truncated.write_bytes(truncated.read_bytes()[:-20])
    for path, message in [
        (write_dicom(tmp_path / "a.dcm", np.stack([pixels] * 3)), "a.dcm is a DICOM volume or series of 3 frames"),
        (
            write_dicom(tmp_path / "b.dcm", pixels, frame=b"data", syntax=uid.JPEGLosslessSV1),
            "needs a codec.*pylibjpeg",
        ),
        (truncated, "c.dcm is unreadable"),
    ]:
        with pytest.raises(pk.InputError, match=message):
            pk.read_image(path)


@pytest.mark.report
@pytest.mark.parametrize("suffix", [".dcm", ""])
def test_patient_id_groups_the_rows_and_reaches_no_output(tmp_path, suffix):
    patients = np.random.default_rng(0).permutation(60) // 3
    ids = [f"1.2.840.{row + 100}" for row in range(60)]
    for row, (id, patient) in enumerate(zip(ids, patients, strict=True)):
        pixels = (create_texture(row)[..., 0] * 4095).astype(np.uint16)
        write_dicom(
            tmp_path / f"data/train/{id}{suffix}", pixels, PatientID=f"MRN{patient}", PatientName="Surname^Given"
        )
    write_dicom(tmp_path / f"data/test/new{suffix}", pixels)
    pd.DataFrame({"id": ids, "grade": np.arange(60) % 3}).to_csv(tmp_path / "data/train.csv", index=False)
    run = pk.cross_validate(tmp_path / "data", tmp_path / "run", 2, epochs=1, **TINY)
    assert pd.read_csv(run.path / "oof.csv").fold.groupby(patients).nunique().max() == 1
    assert len(run.predictor.predict(tmp_path / "data/test")) == len(pd.read_csv(run.path / "submission.csv")) == 1
    text = b"".join(data for name, data in snapshot(run.path).items() if name.suffix in (".csv", ".html", ".json"))
    assert not any(tag in text for tag in (b"MRN1,", b"mrn1,", b"Surname"))


def write_table(directory, **columns):
    pd.DataFrame({"id": [f"f{row}" for row in range(24)], **columns}).to_csv(directory / "train.csv", index=False)
    (directory / "images").mkdir()
    return [directory / f"images/f{row}" for row in range(24)]


@pytest.mark.parametrize(("is_stain", "expected"), [(True, 4), (False, 3)])
def test_a_fourth_plane_of_graded_images_is_a_stain_unless_it_is_transparency(tmp_path, is_stain, expected):
    for row, stem in enumerate(write_table(tmp_path, grade=np.arange(24) % 3)):
        pixels = (create_texture(row, 4) ** 4 * 4000).astype(np.uint16)
        pixels[..., 3] = pixels[..., 3] if is_stain else 65535 * (pixels[..., 3] > 50)
        tifffile.imwrite(f"{stem}.tif", pixels)
    assert pk.ordinal_dls(tmp_path, size=32).one_batch()[0].shape[1] == expected


def test_channels_with_other_names_are_not_matched_by_position(tmp_path):
    def write_stack(stem, planes, names):
        tifffile.imwrite(f"{stem}.ome.tif", planes, metadata={"axes": "CYX", "Channel": {"Name": names}})
        return f"{stem}.ome.tif"

    for row, stem in enumerate(write_table(tmp_path, label=list("ab") * 12)):
        planes = (create_texture(row, 2) * 4000).astype(np.uint16).transpose(2, 0, 1)
        known = write_stack(stem, planes, ["DAPI", "GFP"])
    predictor = pk.fit_predictor(pk.rgby_learner(pk.rgby_dls(tmp_path, size=32), "test_resnet", pretrained=False))
    renamed = write_stack(tmp_path / "new", planes[::-1], ["FITC", "Hoechst"])
    with pytest.raises(pk.InputError, match=r"FITC, Hoechst, where DAPI, GFP were expected.*`channels`"):
        predictor.predict(renamed)
    actual = predictor.predict(renamed, channels=["Hoechst", "FITC"]).scores
    np.testing.assert_array_equal(actual, predictor.predict(known).scores)


@pytest.mark.parametrize("name", ["jet", "turbo", "rainbow"])
def test_a_false_colour_palette_gives_the_stored_intensities(tmp_path, name):
    stored = np.arange(256, dtype=np.uint8).reshape(16, 16)
    palette = (matplotlib.colormaps[name](np.arange(256))[:, :3].T * 65535).astype(np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="palette", colormap=palette)
    for source in (tmp_path / "a.tif", [tmp_path / "a.tif"]):
        np.testing.assert_allclose(pk.read_image(source) * 255, stored[None], atol=1e-3)


@pytest.mark.parametrize(("trained_scale", "other_scale"), [(4095, 16383), (16383, 4095)])
def test_another_bit_depth_is_refused(tmp_path, trained_scale, other_scale):
    images = [create_texture(row)[..., 0] * (0.5 + row % 3 / 4) for row in range(36)]
    for image, stem in zip(images, write_table(tmp_path, grade=np.arange(24) % 3), strict=False):
        Image.fromarray((image * trained_scale).astype(np.uint16)).save(f"{stem}.png")
    dls = pk.ordinal_dls(tmp_path, size=32, normalise="dataset")
    predictor = pk.fit_predictor(pk.ordinal_learner(dls, "test_resnet", pretrained=False))
    assert len(predictor.predict([(image * trained_scale).astype(np.uint16) for image in images[24:]])) == 12
    with pytest.raises(pk.InputError, match="another intensity scale"):
        predictor.predict([(image * other_scale).astype(np.uint16) for image in images[24:]])


@pytest.mark.parametrize(("suffix", "shape", "dtype"), [(".ppm", (8, 9, 3), np.uint8), (".pgm", (8, 9), np.uint16)])
def test_netpbm_files_are_read(tmp_path, suffix, shape, dtype):
    pixels = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=shape, dtype=dtype)
    for stem in write_table(tmp_path, grade=np.arange(24) % 3):
        Image.fromarray(pixels).save(f"{stem}{suffix}")
    expected = np.atleast_3d(pixels).transpose(2, 0, 1) / np.iinfo(dtype).max
    np.testing.assert_allclose(pk.read_image(pk.load_samples(tmp_path).files[0]), expected, atol=1e-6)
