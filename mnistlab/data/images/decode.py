"""One image file to bytes of [H, W, C], upright and opaque."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError, features
from PIL.ImageFile import ImageFile as OpenedImage
from PIL.JpegImagePlugin import JpegImageFile

from mnistlab.data import depth, limits
from mnistlab.data.dataset import Images, ImageShape, PixelRange
from mnistlab.data.pixels import to_channels
from mnistlab.errors import InputError

# Pillow knows many more, some of which start other programs.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
LIBRARIES = ("libjpeg_turbo", "jpg", "zlib", "libtiff", "webp")
SMALL_JPEG_BYTES = 1 << 15
QUARTER_TURNS = (5, 6, 7, 8)  # of EXIF's orientations
SWAPPED = {"RGB;16B": "RGB;16L", "RGB;16L": "RGB;16B", "RGB;16N": "RGB;16B"}  # N is little-endian here
LIGHT_INK = 224  # a drawing at least this bright would vanish on white


Image.preinit()  # with the usual formats loaded, Pillow does not import all the others


@dataclass(slots=True)
class Embedded:
    """An image file that a row of a table holds."""

    table: str
    row: int  # from 1
    store: bytes | memoryview
    start: int = 0
    end: int | None = None

    def __str__(self) -> str:
        return f"{self.table}#{self.row}"

    def __reduce__(self) -> tuple:
        """A worker process gets this image's bytes alone."""
        return Embedded, (self.table, self.row, self.read())

    def read(self) -> bytes:
        return bytes(self.store[self.start : self.end])


@dataclass(frozen=True)
class Absent:
    """An image file that a table lists, and that is not there."""

    name: str

    def __str__(self) -> str:
        return self.name


ImageFile = str | Path | Embedded | Absent


class UnreadableImage(InputError):
    def __init__(self, path: ImageFile, cause: str) -> None:
        super().__init__(f"{path} cannot be read: {cause}\nSave it again as PNG or JPEG.")
        self.cause = cause


def codec_versions() -> dict[str, str]:
    versions = {name: features.version(name) for name in LIBRARIES}
    versions |= {"pillow": features.version("pil"), "simplejpeg": simplejpeg.__version__}
    return {name: version for name, version in versions.items() if version}


def looks_like_image(path: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=FORMATS):
            return True
    except Image.DecompressionBombError:
        return True
    except OSError, ValueError:
        return False


def decode_image(file: ImageFile, pixel_range: PixelRange | None = None) -> Images:
    """The pixels as [H, W, 1] for a grey file and [H, W, 3] for a colour one."""
    return narrowed(file, decode_values(file), pixel_range)


def decode_values(file: ImageFile) -> NDArray:
    """As `decode_image`, but in the file's own numbers if those are not bytes."""
    with suppress(OSError, ValueError, KeyError):  # Pillow judges whatever is unusual
        if (pixels := _small_jpeg(file)) is not None:
            return pixels
    with _opened(file) as image:
        if image.mode != "RGB" or not (swapped := SWAPPED.get(_layout(image))) or image.has_transparency_data:
            return _pixels(image)
        high = _pixels(image)
    # Pillow keeps only the high byte of 16-bit colour. Told the other byte order, it gives the low one.
    with _opened(file) as image:
        image.tile = [
            tile._replace(args=swapped if isinstance(tile.args, str) else (swapped, *(tile.args or ())[1:]))
            for tile in image.tile
        ]
        return high.astype(np.uint16) << 8 | _pixels(image)


def narrowed(file: ImageFile, values: NDArray, pixel_range: PixelRange | None) -> Images:
    """Deep values as bytes: by the training set's range, or else by that of their type."""
    if values.dtype == np.uint8:
        return values
    if values.shape[2] == 3 and not pixel_range:
        return (values >> 8).astype(np.uint8)
    low, high, _ = depth.Extent.of(values)
    white = 1 if values.dtype.kind == "f" else depth.DEEPEST
    if pixel_range and np.isfinite([low, high]).all():
        return depth.as_bytes(values, pixel_range)
    if not 0 <= low <= high <= white:
        raise UnreadableImage(file, f"its values run from {low:g} to {high:g}, not from 0 to {white}")
    return depth.as_bytes(values, (0, white))


def decoded_shape(file: ImageFile) -> ImageShape:
    """The shape that `decode_image` gives. For a camera's photo it needs only the header."""
    with _opened(file) as image:
        if isinstance(image, JpegImageFile):
            turned = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation) in QUARTER_TURNS
            height, width = image.size if turned else image.size[::-1]
            return height, width, 1 if image.mode == "L" else 3
    height, width, channels = decode_values(file).shape
    return height, width, channels


@contextmanager
def _opened(file: ImageFile) -> Iterator[OpenedImage]:
    if isinstance(file, Absent):
        raise UnreadableImage(file, "there is no such image")
    source = io.BytesIO(file.read()) if isinstance(file, Embedded) else file
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(source, formats=FORMATS) as image:
            if image.width * image.height > limits.FILE_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError as error:
        raise UnreadableImage(file, f"it is past the limit of {limits.FILE_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        cause = "it is not in a format that mnistlab reads" if _start(file) else "it is empty"
        raise UnreadableImage(file, cause) from error
    except Exception as error:  # a damaged file can make Pillow raise almost anything
        raise UnreadableImage(file, getattr(error, "strerror", None) or str(error)) from error


def _start(file: ImageFile) -> bytes:
    if isinstance(file, Embedded):
        return file.read()[:SMALL_JPEG_BYTES]
    if isinstance(file, Absent):
        return b""
    with open(file, "rb", buffering=0) as opened:  # noqa: PTH123 - a Path would cost as much as the reading
        return opened.read(SMALL_JPEG_BYTES)


def _small_jpeg(file: ImageFile) -> Images | None:
    """Pillow's pixels from Pillow's codec, without the Python that takes most of its time on small files."""
    data = _start(file)
    if len(data) < SMALL_JPEG_BYTES and data.startswith(b"\xff\xd8") and b"Exif\0" not in data:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        if height * width <= limits.FILE_PIXELS:
            return simplejpeg.decode_jpeg(data, {"Gray": "GRAY", "YCbCr": "RGB"}[colours])
    return None


def _layout(image: OpenedImage) -> str:
    """Pillow's name for how the file stores a pixel, such as `RGB;16B`."""
    args = image.tile[0].args if image.tile else None
    return str(args[0] if isinstance(args, tuple) and args else args)


def _pixels(image: Image.Image) -> NDArray:
    if image.format == "TIFF" or "exif" in image.info:
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode in ("L", "RGB") and not image.has_transparency_data:
        return np.frombuffer(image.tobytes(), np.uint8).reshape(image.height, image.width, -1)
    if image.mode.startswith(("I", "F")):
        return np.asarray(image)[..., None]
    rgba = np.asarray(image.convert("RGBA"))
    colour = rgba[..., :3]
    grey_palette = image.mode in ("P", "PA") and (colour == colour[..., :1]).all()
    if image.mode in ("1", "L", "LA") or grey_palette:
        colour = colour[..., :1]
    return _composited(colour, rgba[..., 3:])


def _composited(colour: Images, alpha: Images) -> Images:
    """On white, or on black if what is drawn is itself nearly white."""
    if alpha.min() == 255:  # as in most screenshots
        return colour
    cover = alpha.astype(np.uint16)
    light = (to_channels(colour, 1) * cover).sum(dtype=np.uint64) >= LIGHT_INK * cover.sum(dtype=np.uint64)
    background = 0 if light else 255
    return ((colour * cover + background * (255 - cover) + 127) // 255).astype(np.uint8)
