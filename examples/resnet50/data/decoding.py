"""From an encoded image to RGB pixels. The content decides the format, never the file's name."""

import io
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image, ImageOps, ImageStat, UnidentifiedImageError

from resnet50.data import bit_depth
from resnet50.data.choices import PixelRange

# Pillow reads more formats, but some of them start another program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "AVIF", "JPEG2000", "PPM")
SUFFIXES = {suffix for suffix, kind in Image.registered_extensions().items() if kind in _FORMATS}

# Decoding a still PNG or a baseline JPEG takes up to 4 bytes a pixel, and other files up to 24.
_MAX_MEGAPIXELS, _MAX_COSTLY_MEGAPIXELS = 200, 50
_MAX_SIDE = 100_000  # Each row and column has a cost of its own.
Image.MAX_IMAGE_PIXELS = None  # Pillow's own limit is lower than ours.
# A larger image is shrunk before anything copies it.
_KEPT_PIXELS = 4096 * 4096
# Large images are decoded in turn, so that their memory doesn't grow with the number of cores.
# A lock would not do: glibc keeps what each thread has freed for that thread.
_ONE_AT_A_TIME = ThreadPoolExecutor(1)

_NEARLY_WHITE = 224


class UnreadableImageError(Exception):
    """Says why one image cannot be used."""


def decode(content: bytes, pixel_range: PixelRange | None = None) -> np.ndarray:
    """Returns uint8 pixels shaped (height, width, 3), upright and opaque."""
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            _check_size(image)
            # A baseline JPEG shrinks as it decodes.
            if math.prod(image.size) <= _KEPT_PIXELS or _is_baseline_jpeg(image):
                return _pixels(image, pixel_range)
            return _ONE_AT_A_TIME.submit(_pixels, image, pixel_range).result()
    except UnreadableImageError:
        raise
    except bit_depth.UnknownRangeError as fault:
        raise UnreadableImageError(str(fault)) from fault
    except UnidentifiedImageError as fault:
        raise UnreadableImageError("it is not an image in a format that we read") from fault
    except Exception as fault:  # Each decoder has errors of its own.
        raise UnreadableImageError(f"it is corrupt or unsupported ({fault})") from fault


def _check_size(image: Image.Image) -> None:
    width, height = image.size
    still_png = image.format == "PNG" and not getattr(image, "is_animated", False)
    if width * height > _MAX_MEGAPIXELS * 10**6:
        limit = f"{_MAX_MEGAPIXELS} megapixels"
    elif width * height > _MAX_COSTLY_MEGAPIXELS * 10**6 and not (
        still_png or _is_baseline_jpeg(image)
    ):
        limit = f"{_MAX_COSTLY_MEGAPIXELS} megapixels, and is no still PNG or baseline JPEG"
    elif max(width, height) > _MAX_SIDE:
        limit = f"{_MAX_SIDE:,} on a side"
    else:
        return
    raise UnreadableImageError(f"it declares {width}x{height} pixels, over {limit}")


def _is_baseline_jpeg(image: Image.Image) -> bool:
    # Cameras add a preview, which makes the format MPO.
    return image.format in ("JPEG", "MPO") and not image.info.get("progressive")


def _pixels(image: Image.Image, pixel_range: PixelRange | None) -> np.ndarray:
    bits = bit_depth.declared(image)
    factor = math.ceil(math.sqrt(math.prod(image.size) / _KEPT_PIXELS))
    if factor > 1:
        size = max(1, image.width // factor), max(1, image.height // factor)
        # The other filters refuse some modes, and make a full copy of an image with alpha.
        image.thumbnail(size, Image.Resampling.NEAREST, reducing_gap=1)
    ImageOps.exif_transpose(image, in_place=True)
    image = bit_depth.to_8_bits(image, bits, pixel_range)
    if image.has_transparency_data:
        image = _opaque(image.convert("RGBA"))
    return np.asarray(image.convert("RGB"))


def _opaque(image: Image.Image) -> Image.Image:
    """Lays the image on white, or on black if it is mostly white itself."""
    alpha = image.getchannel("A")
    lowest, highest = alpha.getextrema()
    if lowest == highest:  # A constant alpha means nothing, and some programs leave it at 0.
        return image
    visible = ImageStat.Stat(image.convert("L"), mask=alpha)
    ground = Image.new(
        "RGB", image.size, "black" if visible.median[0] >= _NEARLY_WHITE else "white"
    )
    ground.paste(image, mask=alpha)
    return ground
