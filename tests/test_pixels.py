"""Palettes, stacks, OME sets, colour spaces, intensity scales, and corrupt files."""

import io
import json
import uuid
from dataclasses import asdict

import cv2
import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image

import proteinkappa as pk
from proteinkappa.datasets.dataset import load_dataset
from proteinkappa.datasets.image_specs import create_image_spec
from proteinkappa.images.cache import ImageStore
from proteinkappa.images.pixel_arrays import to_float
from proteinkappa.images.previews import create_figure
from proteinkappa.images.reading import ImageSpec, compute_digest
from proteinkappa.images.statistics import Normalisation, check_input_scale, fit_normalisation

ROWS, COLUMNS = np.mgrid[:64, :80]
GRADIENT = np.stack([120 + ROWS, 60 + COLUMNS, 200 - ROWS], axis=-1).astype(np.uint8)


def draw_stains(count, maximum=4095, dtype=np.uint16, side=32):
    noise = np.random.default_rng(0).random((count, 10, 10))
    return np.stack([cv2.resize(each, (side, side)) * maximum for each in noise]).astype(dtype)


def write_tiff(path, pixels, **options):
    tifffile.imwrite(path, pixels, **options)
    return path


def write_labels(directory):
    names = sorted(path.name for path in directory.iterdir())
    pd.DataFrame({"id": names, "labels": np.resize(["a", "b", "a|b"], len(names))}).to_csv(
        directory / "train.csv", index=False
    )
    return directory


def load_pixels(directory, **options):
    """Return the data set in `directory`, and all of its images as floats."""
    samples = pk.load_samples(directory, **options)
    dataset = load_dataset(samples, 32, cache="memory", duplicates=False)
    return dataset, to_float(dataset.store.gather(samples.files))


@pytest.mark.parametrize(("dtype", "gain"), [(np.uint16, 1), (np.uint8, 1), (np.uint8, 6)])
def test_display_palette_is_not_applied(tmp_path, dtype, gain):
    stain, level_count = draw_stains(1, 40, dtype), np.iinfo(dtype).max + 1
    palette = np.outer([0, 1, 0], (np.linspace(0, 65535, level_count) * gain).clip(max=65535)).astype(np.uint16)
    path = write_tiff(tmp_path / "a.tif", stain[0], photometric="palette", colormap=palette)
    for source in (path, [path]):
        np.testing.assert_array_equal(pk.read_image(source), to_float(stain))
    spec = create_image_spec([str(path)], 32, is_photo=True)
    np.testing.assert_array_equal(spec.load(path).planes, stain.repeat(3, axis=0))


def test_adaptive_palette_of_a_tinted_channel_is_applied(tmp_path):
    stain = draw_stains(1, 255, np.uint8)[0]
    tinted = Image.fromarray(stain[..., None] * np.array([0, 1, 0], np.uint8))
    tinted.convert("P", palette=Image.ADAPTIVE).save(tmp_path / "a.tif")
    np.testing.assert_allclose(pk.read_image([tmp_path / "a.tif"])[0] * 255, stain, atol=1)


@pytest.mark.parametrize("dtype", ["i4", "u4", "i8", "u8"])
@pytest.mark.parametrize("normalise", ["image", "dataset"])
def test_wide_integers_reach_the_model_with_unit_spread(tmp_path, dtype, normalise):
    for index, stain in enumerate(draw_stains(12, 5, dtype)):
        write_tiff(tmp_path / f"s{index}.tif", stain)
    loaders = pk.rgby_dls(write_labels(tmp_path), size=32, bs=4, normalise=normalise, valid_share=0.3)
    for loader in loaders.loaders:
        assert 0.4 < loader.one_batch()[0].std((2, 3)).median() < 2.5


def test_camera_offset_reaches_the_model_with_unit_spread(tmp_path):
    for index, stain in enumerate(draw_stains(24)):
        write_tiff(tmp_path / f"s{index}.tif", stain + np.uint16(32768))
    table = pd.DataFrame({"id": [f"s{index}" for index in range(24)], "grade": np.arange(24) % 4})
    for loader in pk.ordinal_dls(table, images=tmp_path, size=32, bs=8, valid_share=0.3, normalise="dataset").loaders:
        assert 0.4 < np.mean([float(images.std()) for images, _ in loader]) < 2.5


@pytest.mark.parametrize(
    ("dtypes", "maximum"),
    [
        (["u2"] * 5 + ["f4"], 4095),
        (["f4"] * 5 + ["u2"], 4095),
        (["u2"] * 4 + ["i4", "f8"], 4095),
        (["u1"] * 4 + ["u2", "f4"], 255),
    ],
)
def test_counts_in_mixed_dtypes_are_read_on_one_scale(tmp_path, dtypes, maximum):
    stains = draw_stains(6, maximum)
    for index, dtype in enumerate(dtypes):
        write_tiff(tmp_path / f"s{index}.tif", stains[index].astype(dtype))
    pixels = load_pixels(write_labels(tmp_path))[1]
    np.testing.assert_allclose(pixels[:, 0], stains / (255 if maximum == 255 else 65535), rtol=1e-6)


def test_files_on_irreconcilable_scales_are_refused(tmp_path):
    stains = draw_stains(6)
    for index, stain in enumerate(stains):
        write_tiff(tmp_path / f"s{index}.tif", stain if index else (stain >> 4).astype(np.uint8))
    dataset = load_pixels(write_labels(tmp_path))[0]
    assert pk.audit(tmp_path).other_scale == ["s0"]
    with pytest.raises(pk.InputError, match=r"1 of 6 images .* `normalise`"):
        fit_normalisation(dataset.decoded.records, "dataset")
    write_tiff(tmp_path / "s0.tif", stains[0] / 4095)
    with pytest.raises(pk.InputError, match=r"intensity scale(.|\n)*s0"):
        load_pixels(tmp_path)


def write_ome_set(directory, stains):
    """Write one OME-TIFF per channel, each with the metadata of the whole set."""
    files = {f"a_ch{index}.ome.tif": uuid.UUID(int=index).urn for index in range(len(stains))}
    body = "".join(f'<Channel ID="Channel:0:{index}" SamplesPerPixel="1"/>' for index in range(len(stains))) + "".join(
        f'<TiffData FirstC="{index}" IFD="0" PlaneCount="1"><UUID FileName="{name}">{urn}</UUID></TiffData>'
        for index, (name, urn) in enumerate(files.items())
    )
    for stain, (name, urn) in zip(stains, files.items(), strict=True):
        xml = (
            f'<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="{urn}">'
            '<Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYCZT" Type="uint16" SizeX="32" SizeY="32" '
            f'SizeC="{len(stains)}" SizeZ="1" SizeT="1">{body}</Pixels></Image></OME>'
        )
        write_tiff(directory / name, stain, description=xml, metadata=None)
    return [directory / name for name in files]


def test_ome_set_is_read_by_its_metadata_and_a_missing_file_is_named(tmp_path):
    paths = write_ome_set(tmp_path, stains := draw_stains(3))
    for source in (paths, paths[0], paths[2]):
        np.testing.assert_array_equal(pk.read_image(source), to_float(stains))
    paths[1].unlink()
    for source in (paths, paths[0]):
        with pytest.raises(pk.InputError, match=r"a_ch1\.ome\.tif is missing"):
            pk.read_image(source)


@pytest.mark.parametrize("form", ["ome", "imagej"])
def test_named_channels_are_put_in_one_order(tmp_path, form):
    stains = draw_stains(12).reshape(6, 2, 32, 32)
    for index, planes in enumerate(stains):
        step = (1, -1)[index % 2]
        names = {"Channel": {"Name": ["DAPI", "GFP"][::step]}} if form == "ome" else {"Labels": ["DAPI", "GFP"][::step]}
        write_tiff(tmp_path / f"s{index}.tif", planes[::step], metadata={"axes": "CYX", **names}, **{form: True})
    dataset, pixels = load_pixels(write_labels(tmp_path))
    np.testing.assert_array_equal(pixels, to_float(stains))
    saved_spec = ImageSpec(**json.loads(json.dumps(asdict(dataset.store.spec))))
    np.testing.assert_array_equal(saved_spec.load(tmp_path / "s1.tif").planes, stains[1])


@pytest.mark.parametrize("method", ["max", "mean"])
@pytest.mark.parametrize("axes", ["ZCYX", "CZYX", "ZYX", "pages", "channel files", "npy"])
def test_z_projection_matches_numpy(tmp_path, method, axes):
    stack = draw_stains(20).reshape(10, 2, 32, 32)
    expected, path = getattr(stack, method)(0), tmp_path / "a.tif"
    if axes in ("ZCYX", "CZYX"):
        source = write_tiff(path, stack.swapaxes(0, axes.index("Z")), ome=True, metadata={"axes": axes})
    elif axes == "channel files":
        source = [write_tiff(tmp_path / f"{index}.tif", stack[:, index]) for index in range(2)]
    elif axes == "npy":
        np.save(source := tmp_path / "a.npy", stack)
    else:
        source, expected = (
            write_tiff(path, stack[:, 0], metadata={"axes": axes} if axes == "ZYX" else None),
            expected[:1],
        )
    np.testing.assert_allclose(pk.read_image(source, z_projection=method) * 65535, expected, atol=0.51)
    with pytest.raises(pk.InputError, match="z_projection"):
        pk.read_image(source)


def test_z_projection_and_channels_reach_the_data_set(tmp_path):
    stacks, names = draw_stains(36).reshape(3, 12, 32, 32), [f"marker{index}" for index in range(12)]
    for index, stack in enumerate(stacks):
        write_tiff(tmp_path / f"s{index}.tif", stack)
    write_labels(tmp_path)
    np.testing.assert_array_equal(load_pixels(tmp_path, channels=names)[1], to_float(stacks))
    np.testing.assert_array_equal(load_pixels(tmp_path, z_projection="max")[1][:, 0], to_float(stacks.max(1)))
    with pytest.raises(pk.InputError, match=r"12 pages.*`z_projection`.*`channels`"):
        load_pixels(tmp_path)


@pytest.mark.parametrize("normalise", ["image", "dataset"])
def test_input_on_another_scale_is_refused_or_equivalent(eyes, normalise):
    dataset = load_dataset(samples := pk.load_samples(eyes), 32, duplicates=False)
    pixels, fitted = dataset.store.gather(samples.files[:8]), fit_normalisation(dataset.decoded.records, normalise)
    for normalisation in (fitted, Normalisation(fitted.mean, fitted.std, fitted.floor)):  # The second is format 1's
        for accepted in (pixels, pixels[0], pixels * np.uint16(257), pixels / 255, pixels // 20, pixels * np.uint16(0)):
            check_input_scale(accepted, normalisation)
        refused = [pixels * np.uint16(16), pixels.astype(np.uint16)] + [pixels.astype(np.float32)] * (
            normalise == "dataset"
        )
        for batch in refused:
            with pytest.raises(pk.InputError, match=rf"{batch.dtype} values from .* training images' level was"):
                check_input_scale(batch, normalisation)


@pytest.mark.parametrize(
    ("size", "orientation", "tolerance"),
    [((701, 523), 1, 0), ((701, 523), 6, 0), ((1811, 1303), 6, 0), ((1811, 1303), 1, 2)],
)
def test_jpeg_gives_the_same_pixels_as_path_bytes_pillow_image_and_array(tmp_path, size, orientation, tolerance):
    exif, path = Image.Exif(), tmp_path / "a.jpg"
    exif[274] = orientation
    Image.fromarray(draw_stains(3, 255, np.uint8).transpose(1, 2, 0)).resize(size).save(path, exif=exif, quality=95)
    spec = ImageSpec(32, 3, photo=True, crop=True, uniform_reduction=True)
    array = np.rot90(np.asarray(Image.open(path)), -1 if orientation == 6 else 0)
    for source in (path.read_bytes(), Image.open(path), array):
        np.testing.assert_allclose(spec.load(source).planes.astype(int), spec.load(path).planes, atol=tolerance)


@pytest.mark.parametrize(
    ("mode", "compression"), [("YCbCr", None), ("YCbCr", "jpeg"), ("LAB", None), ("LAB", "tiff_lzw")]
)
def test_tiff_colour_spaces_are_converted_to_rgb(tmp_path, mode, compression):
    Image.fromarray(GRADIENT).convert(mode).save(tmp_path / "a.tif", compression=compression)
    np.testing.assert_allclose(pk.read_image(tmp_path / "a.tif") * 255, GRADIENT.transpose(2, 0, 1), atol=8)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.webp"])
@pytest.mark.parametrize(
    "metadata", [{"icc_profile": bytes(1_500_000)}, {"exif": b"Exif\0\0" + bytes(30)}], ids=["icc", "exif"]
)
def test_unusual_metadata_does_not_change_the_pixels(tmp_path, name, metadata):
    Image.fromarray(GRADIENT).save(tmp_path / name)
    expected = pk.read_image(tmp_path / name)
    Image.fromarray(GRADIENT).save(tmp_path / name, **metadata)
    np.testing.assert_array_equal(pk.read_image(tmp_path / name), expected)


@pytest.mark.parametrize("modes", [["L", *["RGB"] * 5], ["RGB", *["L"] * 5], ["RGBA", "L", "LA", "RGB", "P", "L"]])
def test_grey_images_are_read_from_any_mode(tmp_path, modes):
    images = draw_stains(6, 255, np.uint8)
    for index, mode in enumerate(modes):
        Image.fromarray(images[index]).convert(mode).save(tmp_path / f"s{index}.png")
    pixels = load_pixels(write_labels(tmp_path))[1]
    np.testing.assert_array_equal(pixels, np.broadcast_to(to_float(images)[:, None], pixels.shape))


def test_jpeg_with_zeroed_second_half_is_refused():
    Image.fromarray(GRADIENT).resize((400, 300)).save(file := io.BytesIO(), "JPEG", quality=98)
    data = file.getvalue()
    assert pk.read_image(data + bytes(1000)).shape == (3, 300, 400)
    with pytest.raises(pk.InputError, match="is truncated"):
        pk.read_image(data[: len(data) // 2].ljust(len(data), b"\0"))


@pytest.mark.parametrize("options", [{"ome": True}, {"imagej": True}, {}])
@pytest.mark.parametrize("fraction", [0.3, 0.6, 0.9, 0.99])
def test_truncated_multichannel_tiff_is_refused(tmp_path, options, fraction):
    path = write_tiff(tmp_path / "a.tif", draw_stains(4), photometric="minisblack", metadata={"axes": "CYX"}, **options)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(pk.InputError, match=r"a\.tif is (truncated|unreadable)"):
        pk.read_image(path)


def test_npy_is_read_and_never_unpickled(tmp_path):
    stains = draw_stains(12)
    for array in (stains, stains.transpose(1, 2, 0), stains[None].astype(">u2")):
        np.save(tmp_path / "a.npy", array)
        np.testing.assert_array_equal(pk.read_image(tmp_path / "a.npy"), to_float(stains))
    np.save(tmp_path / "a.npy", np.array([[{}]]))
    with pytest.raises(pk.InputError, match=r"a\.npy is unreadable"):
        pk.read_image(tmp_path / "a.npy")


@pytest.mark.parametrize(
    ("name", "expected"),
    [("a.czi", "CZI"), ("a.ND2", "ND2"), ("a.lif", "LIF")],
)
def test_unsupported_format_is_named_with_a_converter(tmp_path, name, expected):
    (tmp_path / name).write_bytes(bytes(128))
    with pytest.raises(pk.InputError, match=f"{expected}, which is not supported; convert it"):
        pk.read_image(tmp_path / name)


@pytest.mark.parametrize("offset", [0, 70, -2000])
def test_corrupt_cache_is_decoded_again_and_repaired(eyes, tmp_path, offset, monkeypatch):
    def read_cache():
        store = ImageStore(ImageSpec(32, 3), cache_dir=tmp_path)
        return store.fill(sources).records.tobytes(), store.gather(sources).tobytes()

    sources = pk.load_samples(eyes).files[:4]
    expected = read_cache()
    with next(tmp_path.rglob("*.shard")).open("r+b") as file:
        file.seek(offset, 2 if offset < 0 else 0)
        file.write(b"\x7f" * 8)
    assert read_cache() == read_cache() == expected
    monkeypatch.setattr(ImageSpec, "load", None)
    assert read_cache() == expected


def test_digest_depends_only_on_content(eyes, own_eyes):
    originals, copies = (pk.load_samples(directory) for directory in (eyes, own_eyes))
    digests = load_dataset(originals, 32, duplicates=False).decoded.records["digest"].tolist()
    assert digests == load_dataset(copies, 16, duplicates=False).decoded.records["digest"].tolist()
    assert digests == list(map(compute_digest, copies.files))
    assert len(set(digests)) == len(digests)


def test_figure_is_registered_with_pyplot():
    import matplotlib.pyplot as plt

    figure = create_figure()
    assert plt.gcf() is figure
    plt.close(figure)
