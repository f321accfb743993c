"""From an encoded image to RGB pixels. The content decides the format, never the file's name."""

import io

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

# Pillow knows more, but some of those start another program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "AVIF", "JPEG2000", "PPM")
SUFFIXES = {suffix for suffix, kind in Image.registered_extensions().items() if kind in _FORMATS}

_MAX_PIXELS = 200_000_000
Image.MAX_IMAGE_PIXELS = None  # Its own limit is lower than ours.


class UnreadableImageError(Exception):
    """Says why one image cannot be used."""


def decode(content: bytes) -> np.ndarray:
    """Returns uint8 pixels shaped (height, width, 3), upright. Alpha is dropped."""
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            return _pixels(image)
    except UnreadableImageError:
        raise
    except UnidentifiedImageError as fault:
        raise UnreadableImageError("it is not an image in a format that we read") from fault
    except Exception as fault:  # Each decoder has errors of its own.
        raise UnreadableImageError(f"it is corrupt or unsupported ({fault})") from fault


def _pixels(image: Image.Image) -> np.ndarray:
    width, height = image.size
    if width * height > _MAX_PIXELS:
        raise UnreadableImageError(
            f"it declares {width}x{height} pixels, over {_MAX_PIXELS // 10**6} megapixels"
        )
    if image.mode == "F":
        raise UnreadableImageError("its pixels are floats, whose range is unknown")
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # Grey of 16 bits, which `convert` would clip.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    image.info.pop("transparency", None)
    return np.asarray(image.convert("RGB"))
