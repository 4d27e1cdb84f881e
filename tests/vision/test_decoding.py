import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageOps

from torch_lowrank.vision import read_image, read_images

PLANES = np.random.default_rng(0).integers(4096, size=(8, 20, 20), dtype=np.uint16)
RGB = np.moveaxis(PLANES[:3], 0, 2)


def assert_reads_as(source, planes, white=65535, atol=1e-6):
    got = read_image(source, 20)
    np.testing.assert_allclose(
        got, np.broadcast_to(planes / white, got.shape), rtol=1e-6, atol=atol
    )
    assert len(got) == (3 if len(planes) == 1 else len(planes))


@pytest.fixture
def tiff(tmp_path):
    def write(pixels, **options):
        tifffile.imwrite(tmp_path / "a.tif", pixels, **options)
        return tmp_path / "a.tif"

    return write


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 8])
@pytest.mark.parametrize("layout", ["contig", "separate", "imagej", "ome", "pages", "last"])
def test_channels_in_any_layout(tiff, count, layout):
    planes = PLANES[:count]
    options = {"photometric": "minisblack"}
    if layout in ("imagej", "ome"):
        options |= {layout: True, "metadata": {"axes": "CYX"}}
    elif layout in ("contig", "separate") and count > 1:
        options |= {"planarconfig": layout}
    stored = np.moveaxis(planes, 0, 2) if layout in ("contig", "last") else planes
    assert_reads_as(tiff(stored, **options), planes)
    if layout == "imagej":
        assert_reads_as(Image.open(tiff(stored, **options)), planes)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"byteorder": ">"},
        {"bigtiff": True},
        {"tile": (16, 16)},
        {"compression": "lzw", "predictor": True},
        {"compression": "zlib"},
        {"compression": "packbits"},
    ],
)
def test_colour_keeps_its_sixteen_bits(tiff, options):
    assert_reads_as(tiff(RGB, photometric="rgb", **options), PLANES[:3])


def test_other_deep_formats(tmp_path, tiff):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(RGB.copy()))
    assert_reads_as(tmp_path / "a.png", PLANES[:3])
    (tmp_path / "a.ppm").write_bytes(b"P6 20 20 65535\n" + RGB.astype(">u2").tobytes())
    assert_reads_as(tmp_path / "a.ppm", PLANES[:3])
    assert_reads_as(tiff(PLANES[0], bitspersample=12), PLANES[:1])


@pytest.mark.parametrize(
    ("dtype", "white"),
    [("i1", 255), ("i2", 65535), ("i4", 65535), ("u4", 65535), ("f2", 1), ("f4", 1), ("f8", 1)],
)
def test_every_sample_format_keeps_its_sign(tiff, dtype, white):
    planes = PLANES[:1] // 20 - (0 if dtype[0] == "u" else 100.0)
    assert_reads_as(tiff(planes[0].astype(dtype)), planes, white)


def test_photometric_kinds(tiff):
    grey, colour = (PLANES[0] // 16).astype("u1"), (RGB // 16).astype("u1")
    planes = np.moveaxis(colour, 2, 0)
    assert_reads_as(tiff(65535 - PLANES[0], photometric="miniswhite"), PLANES[:1])
    assert_reads_as(tiff(grey > 99, photometric="minisblack"), grey[None] > 99, 1)
    assert_reads_as(tiff(grey > 99, photometric="miniswhite"), grey[None] <= 99, 1)
    assert_reads_as(tiff(grey // 16, bitspersample=4), grey[None] // 16, 15)
    colormap = np.random.default_rng(0).integers(65536, size=(3, 256), dtype=np.uint16)
    assert_reads_as(tiff(grey, photometric="palette", colormap=colormap), colormap[:, grey])
    path = tiff(grey)
    for mode in "CMYK", "YCbCr", "RGBA":
        Image.fromarray(colour).convert(mode).save(path)
        assert_reads_as(path, planes, 255, atol=0.02)
    flat = np.broadcast_to(np.uint8([200, 90, 40]), (20, 20, 3))
    assert_reads_as(tiff(flat, compression="jpeg"), np.moveaxis(flat, 2, 0), 255, atol=0.02)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.tif", "a.png"])
def test_orientations_agree_with_pillow(tmp_path, orientation, name):
    image = Image.fromarray((PLANES[0] // 16).astype("u1"))
    image.getexif()[0x0112] = orientation
    image.save(tmp_path / name, exif=image.getexif())
    expected = np.asarray(ImageOps.exif_transpose(image))[None]
    assert_reads_as(tmp_path / name, expected, 255)
    with Image.open(tmp_path / name) as loaded:
        loaded.load()
        assert_reads_as(loaded, expected, 255)


def test_thumbnails_and_pyramids_are_not_planes(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(PLANES[0, :7, :7], subfiletype=1, metadata=None)
        writer.write(PLANES[0], metadata=None)
        writer.write(PLANES[0, ::2, ::2], subfiletype=1, metadata=None)
    assert_reads_as(tmp_path / "a.tif", PLANES[:1])


@pytest.mark.parametrize(
    ("pixels", "options", "message"),
    [
        (PLANES, {"imagej": True, "metadata": {"axes": "ZYX"}}, "stack"),
        (PLANES, {"ome": True, "metadata": {"axes": "TYX"}}, "stack"),
        (np.zeros((18, 20, 20), "u1"), {}, "18 planes"),
        (np.where(PLANES[0] > 9, 1, np.nan), {}, "NaN"),
        (PLANES[0] * 1j, {}, "complex"),
    ],
)
def test_what_is_not_one_image_is_refused_by_name(tiff, pixels, options, message):
    with pytest.raises(ValueError, match=rf"a\.tif.*{message}"):
        read_images(tiff(pixels, **options), labelled=False).check()


def test_a_truncated_tiff_is_refused(tiff):
    path = tiff(PLANES[0])
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"a\.tif is not a readable image"):
        read_image(path, 8)


def test_arrays_and_tensors_in_either_order():
    for given in RGB, PLANES[:3], torch.tensor(PLANES[:3]), torch.tensor(RGB / 65535):
        assert_reads_as(given, PLANES[:3])


@pytest.mark.parametrize(
    ("fourth", "count"), [(PLANES[3], 4), (0 * PLANES[3], 4), (0 * PLANES[3] + 65535, 3)]
)
def test_a_fourth_channel_is_kept_unless_it_is_opacity(tiff, fourth, count):
    path = tiff(np.dstack([RGB, fourth]), photometric="rgb", extrasamples=["unassalpha"])
    assert read_images(path, labelled=False).dataset(20)[0][0].shape == (count, 20, 20)
