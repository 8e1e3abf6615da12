"""Decodes an image to what a viewer would show: upright, in RGB, and on white."""

import io
import math
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from caravan.cluster.media import BadMediaError, MediaFile
from caravan.media.formats import check_file
from caravan.media.limits import MAX_FILE_BYTES, MAX_JPEG_SCANS, MAX_PIXELS, MAX_SIDE_PIXELS

# No projector reads nearly this many, and libmtmd makes several copies. Larger images are reduced.
MAX_KEPT_PIXELS = 25_000_000
# Projectors scale a thinner image's short side to nothing, so it is padded to this ratio.
MAX_ASPECT_RATIO = 100

_START_OF_SCAN = b"\xff\xda"
_TRANSPOSES = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_TOO_LARGE = f"the limits are {MAX_PIXELS:,} pixels, and {MAX_SIDE_PIXELS:,} on a side"

Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # Pillow's own would warn of a 108-megapixel photo
# Pillow refuses a PNG with 1 MiB of compressed metadata, which editors pass. Its total still holds.
PngImagePlugin.MAX_TEXT_CHUNK = MAX_FILE_BYTES


def decode_image(file: MediaFile) -> NDArray[np.uint8]:
    """The first frame, in the shape (height, width, 3). Raises BadMediaError."""
    name = check_file(file)
    try:
        with Image.open(io.BytesIO(file.data), formats=[name.upper()]) as opened:
            _check_header(opened, file.data)
            factor = _reduction(opened.size)
            opened.draft(None, (-(-opened.width // factor), -(-opened.height // factor)))
            opened.load()
            image = _in_rgb(opened)
            if (factor := _reduction(image.size)) > 1:  # `draft` reduces only a JPEG
                image = image.reduce(factor)
            if (transpose := _upright_transpose(opened)) is not None:
                image = image.transpose(transpose)
            return np.asarray(_padded(image))
    except (BadMediaError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise BadMediaError(f"the image is too large: {_TOO_LARGE}") from None
    except UnidentifiedImageError:
        raise BadMediaError(f"the {name} image has a damaged or unsupported header") from None
    except Exception as error:  # Pillow's decoders raise errors of many types
        raise BadMediaError(f"the {name} image is damaged ({error})") from None


def _check_header(image: Image.Image, data: bytes) -> None:
    if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE_PIXELS:
        raise BadMediaError(
            f"the image is too large at {image.width} x {image.height}: {_TOO_LARGE}"
        )
    if image.info.get("progressive") and data.count(_START_OF_SCAN) > MAX_JPEG_SCANS:
        raise BadMediaError(f"the JPEG image has more than {MAX_JPEG_SCANS} scans")


def _reduction(size: tuple[int, int]) -> int:
    return math.ceil(math.sqrt(math.prod(_padded_size(size)) / MAX_KEPT_PIXELS))


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        levels = np.asarray(image)
        grey = (levels >> 8).astype(np.uint8)
        if "transparency" in image.info:
            grey[levels == image.info["transparency"]] = 255
        image = Image.fromarray(grey)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    background = Image.new("RGB", image.size, "white")
    background.paste(layer, mask=layer)
    return background


def _upright_transpose(image: Image.Image) -> Image.Transpose | None:
    with suppress(Exception):  # viewers show an image whose EXIF is damaged
        return _TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _padded_size(size: tuple[int, int]) -> tuple[int, int]:
    least = math.ceil(max(size) / MAX_ASPECT_RATIO)
    return max(size[0], least), max(size[1], least)


def _padded(image: Image.Image) -> Image.Image:
    if (size := _padded_size(image.size)) == image.size:
        return image
    background = Image.new("RGB", size, "white")
    background.paste(image)
    return background
