"""From a file, a PIL image, an array or a tensor to upright pixels at their full depth."""

import math
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import tifffile
import torch
from PIL import ExifTags, Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from torch_lowrank.estimators.inputs import to_numpy

MAX_PIXELS = 80_000_000
MAX_CHANNELS = 16
_PILLOW_FORMATS = ("PNG", "JPEG", "BMP", "WEBP", "PPM")

Source = str | PathLike | Image.Image | np.ndarray | torch.Tensor


@dataclass(frozen=True)
class Picture:
    """Pixels (H, W, C) in their own type. With `alpha`, the last channel is marked as opacity."""

    pixels: np.ndarray
    alpha: bool = False

    @property
    def white(self) -> int:
        """The pixel value that is read as 1."""
        return 1 if self.pixels.dtype.kind == "f" else 255 if self.pixels.itemsize == 1 else 65535

    @property
    def channels(self) -> int:
        """How many channels a network gets: grey is repeated as RGB, and opacity is dropped."""
        count = self.pixels.shape[2] - self.alpha
        return 3 if count == 1 else count

    def for_network(self, channels: int) -> np.ndarray | None:
        """The pixels with that many channels, or one to repeat as RGB; None if they have others."""
        if self.pixels.shape[2] == channels:
            return self.pixels
        pixels = self.pixels[..., :-1] if self.alpha else self.pixels
        return pixels if channels in (self.channels, pixels.shape[2]) else None


class _TooLargeError(ValueError):
    pass


def decode(source: Source, name: object, draft: int | None = None) -> Picture:
    """The image, or a ValueError that calls it `name` and gives the cause.

    With `draft`, a file is read as models of format 1 saw it: by Pillow alone, which may decode a
    JPEG at a lower resolution, with sides of at least that.
    """
    try:
        if isinstance(source, np.ndarray | torch.Tensor):
            picture = _from_array(to_numpy(source))
        elif isinstance(source, Image.Image) and not _is_untouched(source):
            picture = _from_pillow(source)
        else:
            path = getattr(source, "filename", source)
            picture = _read_draft(path, draft) if draft else _read(path)  # type: ignore[arg-type]
        pixels = picture.pixels
        _check_size(*pixels.shape)
        if pixels.dtype.kind not in "buif":
            raise ValueError(f"its pixels are {pixels.dtype}, not real numbers")
        if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
            raise ValueError("it holds NaN or infinity")
    except (_TooLargeError, Image.DecompressionBombError):
        raise ValueError(f"{name} is over the limit of {MAX_PIXELS:,} pixels") from None
    except MemoryError:
        raise
    except Exception as error:  # on a damaged file, a decoder can raise nearly anything
        raise ValueError(f"{name} is not a readable image: {error}") from error
    return replace(picture, pixels=pixels * np.uint8(255)) if pixels.dtype == bool else picture


def _check_size(height: int, width: int, channels: int = 1) -> None:
    if height * width > MAX_PIXELS:
        raise _TooLargeError
    if not height * width * channels:
        raise ValueError("it is empty")
    if channels > MAX_CHANNELS:
        raise ValueError(f"it is a stack of {channels} planes, over the {MAX_CHANNELS} of an image")


def _from_array(array: np.ndarray) -> Picture:
    """The channels are on the first axis or the last, whichever is shorter."""
    if array.ndim not in (2, 3):
        raise ValueError(f"its shape is {array.shape}, not (H, W), (H, W, C) or (C, H, W)")
    if array.ndim == 3 and array.shape[0] < array.shape[2]:
        array = np.moveaxis(array, 0, 2)
    pixels = np.atleast_3d(array)
    return Picture(pixels, alpha=pixels.shape[2] == 4)


def _is_untouched(image: Any) -> bool:
    """Whether Pillow has only opened a file, of which it might drop channels and bits."""
    if not (getattr(image, "filename", "") and image.tile and image.tell() == 0):
        return False
    return image.format in ("TIFF", "PNG") and Path(image.filename).is_file()


def _read_draft(path: str | PathLike, side: int) -> Picture:
    with Image.open(path, formats=[*_PILLOW_FORMATS, "TIFF"]) as image:
        _check_size(image.height, image.width)
        if image.format == "TIFF" and getattr(image, "is_animated", False):
            raise ValueError("it is a stack; save one plane to a file")
        image.draft(None, (side, side))
        return _from_pillow(image)


def _read(path: str | PathLike) -> Picture:
    with Path(path).open("rb") as file:
        header = file.read(25)
    if header[:2] in (b"II", b"MM"):
        return _read_tiff(path)
    with Image.open(path, formats=_PILLOW_FORMATS) as image:
        _check_size(image.height, image.width)
        # Pillow keeps only 8 bits of colour.
        if image.format == "PNG" and header[24] == 16:
            pixels = np.atleast_3d(imagecodecs.png_decode(Path(path).read_bytes()))
            return Picture(_upright(pixels[..., : 3 if pixels.shape[2] > 2 else 1], _turn(image)))
        tile: Any = image.tile[0] if image.format == "PPM" and image.mode == "RGB" else None
        if tile and tile[0] == "ppm" and (white := tile[3][1]) > 255:
            shape = image.height, image.width, 3
            pixels = np.fromfile(path, ">u2", math.prod(shape), offset=tile[2]).reshape(shape)
            return Picture(pixels / np.float32(white))
        return _from_pillow(image)


def _from_pillow(image: Image.Image) -> Picture:
    deep = image.mode[0] in "IF"  # Pillow's own conversion would clip these to white
    grey_or_rgb = "L" if Image.getmodebase(image.mode) == "L" and image.mode != "P" else "RGB"
    pixels = np.asarray(image if deep else image.convert(grey_or_rgb))
    return Picture(_upright(np.atleast_3d(pixels), _turn(image)))


def _turn(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Undo an orientation tag of TIFF and EXIF."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    mirrored = {0: orientation in (3, 4, 7, 8), 1: orientation in (2, 3, 6, 7)}
    return np.flip(pixels, tuple(axis for axis in mirrored if mirrored[axis]))


def _read_tiff(path: str | PathLike) -> Picture:
    with tifffile.TiffFile(path) as tiff:
        if not tiff.series:
            raise ValueError("it has no pages")
        # Smaller series are thumbnails, labels or overviews.
        areas = [part.keyframe.imagelength * part.keyframe.imagewidth for part in tiff.series]
        series = tiff.series[int(np.argmax(areas))]
        page = series.keyframe
        sizes = [(axis, n) for axis, n in zip(series.axes, series.shape, strict=True) if n > 1]
        if areas.count(max(areas)) > 1 or any(axis not in "YXSCEQ" for axis, _ in sizes):
            raise ValueError(
                "it is a stack; save one plane to a file or, if the pages are channels, "
                "mark them so, as ImageJ and OME-TIFF do"
            )
        # tifffile writes an array without named axes as pages "Q", wherever its channels are.
        unnamed = series.axes == "QYX" and series.shape[2] <= series.shape[0]
        order = [0, 1] if unnamed else [series.axes.index(axis) for axis in "YX"]
        height, width = (series.shape[axis] for axis in order)
        _check_size(height, width, series.size // max(height * width, 1))
        pixels = np.moveaxis(series.asarray(), order, [0, 1]).reshape(height, width, -1)
        pixels = _upright(pixels, page.tags.valueof("Orientation", 1))
        alpha = page.extrasamples[-1:] in ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,))
        return Picture(_as_light(pixels, page), alpha)


def _as_light(pixels: np.ndarray, page: Any) -> np.ndarray:
    """A TIFF's samples as amounts of light, by its photometric tag."""
    kind, top = page.photometric, 2**page.bitspersample - 1
    if kind == PHOTOMETRIC.PALETTE and pixels.shape[2] == 1:
        return page.colormap.T[pixels[..., 0].astype(np.intp)]
    if pixels.dtype == bool or page.bitspersample < 8:
        pixels, top = (pixels * (255 / top)).round().astype(np.uint8), 255
    if kind in (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.SEPARATED):
        pixels = 1 - pixels if pixels.dtype.kind == "f" else ~pixels & pixels.dtype.type(top)
    if kind == PHOTOMETRIC.SEPARATED and pixels.shape[2] == 4:  # CMYK, by now inverted
        return (pixels[..., :3] * (pixels[..., 3:] / top)).astype(pixels.dtype)
    from_jpeg = page.compression in (tifffile.COMPRESSION.JPEG, tifffile.COMPRESSION.OJPEG)
    if kind == PHOTOMETRIC.YCBCR and not from_jpeg:  # the JPEG decoder gives RGB
        planes = [Image.fromarray(plane) for plane in np.moveaxis(pixels, 2, 0)]
        return np.asarray(Image.merge("YCbCr", planes).convert("RGB"))
    if kind in (PHOTOMETRIC.CIELAB, PHOTOMETRIC.ICCLAB, PHOTOMETRIC.ITULAB, PHOTOMETRIC.CFA):
        raise ValueError(f"its colours are stored as {kind.name}; save it as RGB")
    return pixels
