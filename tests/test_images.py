"""Images as microscopes, ImageJ and cameras write them."""

import struct
import zlib

import numpy as np
import pytest
import tifffile
from helpers import command, python, write_image
from PIL import Image, ImageOps

import proteinkappa as pk
from proteinkappa.images.cache import ImageStore
from proteinkappa.images.previews import make_composite
from proteinkappa.images.reading import ImageSpec

RNG = np.random.default_rng(0)
STAINS = RNG.integers(4096, size=(5, 24, 32), dtype=np.uint16)
PHOTO = np.asarray(Image.fromarray(RNG.integers(60, 255, (3, 4, 3), dtype=np.uint8)).resize((64, 48), Image.BICUBIC))


def assert_decodes_to(source, planes, **options):
    scale = np.iinfo(planes.dtype).max if planes.dtype.kind in "iu" else 1
    result = pk.read_image(source, **options)
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, planes / scale, atol=1e-7)


@pytest.mark.parametrize("n_channels", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize("layout", ["imagej", "ome", "pages", "appended", "planar", "interleaved", "channels-last"])
def test_tiff_layouts(tmp_path, layout, byteorder, n_channels):
    path, planes = tmp_path / "a.tif", STAINS[:n_channels]
    last, grey = planes.transpose(1, 2, 0), {"photometric": "minisblack", "byteorder": byteorder}
    if layout in ("imagej", "ome"):
        tifffile.imwrite(path, planes, metadata={"axes": "CYX"}, **{layout: True}, **grey)
    elif layout == "appended":
        for plane in planes:
            tifffile.imwrite(path, plane, append=True, **grey)
    elif layout == "pages" or n_channels == 1:
        tifffile.imwrite(path, planes, metadata=None, **grey)
    else:
        config = {"planar": "separate", "interleaved": "contig"}.get(layout)
        tifffile.imwrite(path, planes if layout == "planar" else last, planarconfig=config, **grey)
    assert_decodes_to(path, planes)


@pytest.mark.parametrize("compression", ["lzw", "zlib", "packbits", "zstd"])
@pytest.mark.parametrize("options", [{}, {"tile": (16, 16)}, {"bigtiff": True}, {"rowsperstrip": 5}])
def test_tiff_compression(tmp_path, compression, options):
    tifffile.imwrite(tmp_path / "a.tiff", STAINS[:2], compression=compression, **options)
    assert_decodes_to(tmp_path / "a.tiff", STAINS[:2])


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "i2", "i4", "f2", "f4", "f8", "?"])
def test_tiff_types(tmp_path, dtype):
    plane = (STAINS[0] % 200).astype(dtype)
    tifffile.imwrite(tmp_path / "a.tif", plane, photometric="minisblack")
    assert_decodes_to(tmp_path / "a.tif", plane[None].astype(float) if dtype[0] in "f?" else plane[None])


def test_tiff_thumbnail_miniswhite_and_imagej_palette(tmp_path):
    plane, path = (STAINS[0] >> 4).astype(np.uint8), tmp_path / "a.tif"
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(plane)
        tiff.write(plane[::4, ::4], subfiletype=1)
    assert_decodes_to(path, plane[None])
    tifffile.imwrite(path, 255 - plane, photometric="miniswhite")
    assert_decodes_to(path, plane[None])
    tifffile.imwrite(
        path, plane, imagej=True, colormap=np.outer([0, 1, 0], np.arange(256)[::-1] * 257).astype(np.uint16)
    )
    assert_decodes_to(path, plane[None])


@pytest.mark.parametrize(
    ("shape", "axes", "message"),
    [
        ((3, 8, 8), "ZYX", "z-stack of 3"),
        ((4, 8, 8), "TYX", "time series of 4"),
        ((5, 2, 8, 8), "ZCYX", "z-stack of 5 slices and 2 channels"),
        ((30, 20, 20), None, "stack of 30 pages"),
    ],
)
def test_ambiguous_tiff_error_names_its_axes(tmp_path, shape, axes, message):
    tifffile.imwrite(tmp_path / "a.tif", np.zeros(shape, np.uint8), imagej=bool(axes), metadata=axes and {"axes": axes})
    with pytest.raises(pk.InputError, match=message):
        pk.read_image(tmp_path / "a.tif")


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("one_file", [True, False])
def test_fourth_channel_is_not_treated_as_alpha(tmp_path, suffix, one_file):
    pixels = np.full((20, 20, 4), [200, 200, 200, 0], np.uint8)
    source = str(tmp_path / f"a{suffix}")
    Image.fromarray(pixels).save(source)
    if not one_file:
        source = tuple(
            str(write_image(tmp_path / f"{number}{suffix}", pixels[..., number].copy())) for number in range(4)
        )
    planes = ImageSpec(8, 4).load(source).planes
    assert (planes.reshape(4, -1).T == [200, 200, 200, 0]).all()
    assert make_composite(planes).min() > 0.7


def test_mixed_bit_depths_preserve_intensities(tmp_path):
    levels = np.tile(np.array([0, 200, 1000, 4095, 60000], np.uint16), (5, 1))
    assert_decodes_to(write_image(tmp_path / "levels.png", levels), levels[None])
    assert_decodes_to(write_image(tmp_path / "colour.png", STAINS[:3].transpose(1, 2, 0)), STAINS[:3])
    image = PHOTO[:32, :32, 0]
    sources = [
        str(write_image(tmp_path / "8.png", image)),
        str(write_image(tmp_path / "16.png", image * np.uint16(257))),
    ]
    store = ImageStore(ImageSpec(32, 1), cache_dir=tmp_path)
    store.fill(sources)
    np.testing.assert_array_equal(*store.gather(sources))


def test_12_bit_levels_are_preserved_in_batches_and_previews(tmp_path):
    pixels = np.arange(4096, dtype=np.uint16).reshape(64, 64)
    for name in "abcd":
        tifffile.imwrite(tmp_path / f"{name}.tif", np.dstack([RNG.permutation(pixels.ravel()).reshape(64, 64)] * 3))
    (tmp_path / "train.csv").write_text("id,grade\na,0\nb,0\nc,1\nd,1\n")
    for make in (pk.rgby_dls, pk.ordinal_dls):
        images = make(tmp_path, size=64, crop=False).valid.one_batch()[0]
        assert len(images[0, 0].unique()) == 4096
        assert 0.9 < images.std() < 1.1
    assert make_composite(pk.read_image(tmp_path / "a.tif"), photo=True).mean() > 0.4


@pytest.mark.parametrize("tint", [(0, 0, 1), (1, 1, 0), (0, 1, 0), (1, 1, 1)])
@pytest.mark.parametrize("form", ["RGB.jpg", "RGB.png", "RGBA.png", "P.png", "RGB.tif"])
def test_tinted_channel_files_preserve_intensity(tmp_path, tint, form):
    plane, path = PHOTO[..., 0], tmp_path / form
    Image.fromarray(plane[..., None] * np.array(tint, np.uint8)).convert(path.stem, palette=Image.ADAPTIVE).save(path)
    assert pk.read_image([path, path])[0].mean() * 255 == pytest.approx(plane.mean(), abs=1.5)


@pytest.mark.parametrize(
    "name",
    [
        "RGB.png",
        "RGBA.png",
        "L.png",
        "LA.png",
        "P.png",
        "1.png",
        "RGB.JPG",
        "L.jpeg",
        "CMYK.jpg",
        "RGB.tif",
        "RGBA.tif",
        "P.tif",
        "CMYK.tif",
        "RGB.bmp",
        "RGB.webp",
    ],
)
def test_photographs_match_pillow(tmp_path, name):
    path = tmp_path / "résumé 眼 底" / name
    path.parent.mkdir()
    Image.fromarray(PHOTO).convert(path.stem).save(path)
    assert_decodes_to(path, np.asarray(Image.open(path).convert("RGB")).transpose(2, 0, 1), photo=True)


def test_wrong_extension_and_opaque_alpha_are_ignored(tmp_path):
    Image.fromarray(PHOTO).convert("RGBA").save(tmp_path / "a.jpg", format="PNG")
    assert_decodes_to(tmp_path / "a.jpg", PHOTO.transpose(2, 0, 1))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_orientation_tags(tmp_path, suffix, orientation):
    exif, path = Image.Exif(), tmp_path / f"a.{suffix}"
    exif[0x0112] = orientation
    Image.fromarray(PHOTO).save(path, exif=exif)
    with path.open("rb") as file:
        assert_decodes_to(path, np.asarray(ImageOps.exif_transpose(Image.open(file))).transpose(2, 0, 1))


def test_large_photograph_is_resized_identically_from_every_format(tmp_path):
    large, spec = np.asarray(Image.fromarray(PHOTO).resize((701, 523))), ImageSpec(32, 3, photo=True, crop=True)
    forms = {
        "rgb.png": large,
        "deep.png": large * np.uint16(257),
        "alpha.png": np.dstack([large, large[..., 0]]),
        "rgb.tif": large,
    }
    for name, pixels in forms.items():
        result = pk.read_image(spec.load(write_image(tmp_path / name, pixels)).planes)
        np.testing.assert_allclose(result, spec.load(large).planes / 255, atol=1.01 / 255)
    data = bytearray((tmp_path / "rgb.png").read_bytes())
    data[len(data) // 2] ^= 1
    (tmp_path / "rgb.png").write_bytes(data)
    with pytest.raises(pk.InputError, match="unreadable"):
        spec.load(tmp_path / "rgb.png")


def test_black_photograph_gives_finite_batches(own_eyes):
    for number in range(0, 96, 2):
        write_image(own_eyes / f"train_images/tr{number:05}.png", np.zeros((30 + number, 50, 3), np.uint8))
    for normalise in ("image", "dataset"):
        assert all(
            images.isfinite().all()
            for dl in pk.ordinal_dls(own_eyes, size=32, normalise=normalise).loaders
            for images, _ in dl
        )


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif"])
@pytest.mark.parametrize("fraction", [0, 0.01, 0.5, 0.9])
def test_truncated_file_raises_input_error(tmp_path, suffix, fraction):
    path = write_image(tmp_path / f"a{suffix}", PHOTO)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(pk.InputError, match=rf"a\{suffix} is (empty|truncated|unreadable)"):
        pk.read_image(path)


def test_every_bad_channel_file_is_listed_before_training(own_cells, tmp_path, cli):
    directory = own_cells / "train"
    (directory / "tr00001_yellow.png").unlink()
    (directory / "tr00002_red.png").write_bytes(b"")
    (directory / "tr00003_blue.png").write_bytes((directory / "tr00003_blue.png").read_bytes()[:200])
    write_image(directory / "tr00004_green.png", np.zeros((9, 9), np.uint8))
    (own_cells / "test/te00001_red.png").write_text("<html>")
    status, _, errors = cli("train", own_cells, "--out", tmp_path / "run")
    assert status == 1
    for cause in (
        "tr00001_yellow.png is missing",
        "tr00002_red.png is empty",
        "tr00003_blue.png is truncated",
        "tr00004_green.png is 9 x 9",
        "te00001_red.png is unreadable",
    ):
        assert cause in errors
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("form", ["png", "jpg", "tif"])
def test_oversized_header_is_refused_under_a_memory_limit(own_eyes, form):
    resource = pytest.importorskip("resource")
    path = own_eyes / "train_images/tr00000.png"
    data = bytearray(write_image(own_eyes / f"scratch.{form}", PHOTO).read_bytes())
    if form == "png":
        data[16:24] = struct.pack(">II", 60000, 60000)
        data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    elif form == "jpg":
        start = data.index(b"\xff\xc0") + 5
        data[start : start + 4] = struct.pack(">HH", 60000, 60000)
    path.write_bytes(data)
    if form == "tif":
        with tifffile.TiffFile(path, mode="r+") as tiff:
            for tag in (256, 257):
                tiff.pages.first.tags[tag].overwrite(60000)
    done = command("audit", own_eyes, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30)))
    assert done.returncode == 1
    assert "tr00000.png is over the limit of 170,000,000 pixels" in done.stdout


def test_path_that_an_ascii_locale_cannot_encode_is_reported(monkeypatch):
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0"}.items():
        monkeypatch.setenv(name, value)
    code = """
from proteinkappa.images.cache import ImageSpec, ImageStore
print(ImageStore(ImageSpec(8, 1), cache="none").fill(["/" + chr(233) + "/a.png"]).problems[0])
"""
    assert "a.png has a path that the locale cannot encode; set PYTHONUTF8=1" in python(code)


def test_tiff_axes_of_length_one_are_ignored(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", STAINS[None, None, :2], metadata={"axes": "TZCYX"})
    assert_decodes_to(tmp_path / "a.tif", STAINS[:2])


def test_an_error_in_this_package_is_not_reported_as_an_unreadable_file(tmp_path, monkeypatch):
    tifffile.imwrite(tmp_path / "a.tif", STAINS[0])
    monkeypatch.delattr(tifffile.TiffPageSeries, "asarray")
    with pytest.raises(AttributeError, match="asarray"):
        pk.read_image(tmp_path / "a.tif")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".bmp", ".webp"])
def test_a_corrupt_header_is_decoded_or_raises_input_error(tmp_path, suffix):
    path, rng, error_count = write_image(tmp_path / f"a{suffix}", PHOTO), np.random.default_rng(0), 0
    original = np.frombuffer(path.read_bytes(), np.uint8)
    for _ in range(300):
        corrupt = original.copy()
        corrupt[rng.integers(-200, 200, 3) % len(corrupt)] = rng.choice([0, 1, 2, 7, 255], 3)
        path.write_bytes(corrupt.tobytes())
        try:
            assert pk.read_image(path).ndim == 3
        except pk.InputError:
            error_count += 1
    assert error_count
