"""Scales pixels of more than 8 bits to 8. A file's depth often overstates its values' range."""

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, TiffImagePlugin

from resnet50.data.choices import PixelRange

# Values that leave the top four bits unused would all be nearly black.
_UNUSED_BITS = 4


class UnknownRangeError(Exception):
    """The file does not say which values are black and white."""


def declared(image: Image.Image) -> int | None:
    """Bits per sample, in formats that Pillow doesn't rescale. Call it before the image loads."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return int(max(image.tag_v2.get(ExifTags.Base.BitsPerSample, (1,))))
    if isinstance(image, PngImagePlugin.PngImageFile) and ";16" in str(image.tile[0].args):
        return 16
    return None


def to_8_bits(image: Image.Image, bits: int | None, pixel_range: PixelRange | None) -> Image.Image:
    if image.mode[0] in "IF":  # Grey, which `convert` would clip.
        return _scaled(image, min(bits or 16, 16), pixel_range)
    if bits == 16:
        _check_colour(image, pixel_range)
    return image


def _scaled(image: Image.Image, bits: int, pixel_range: PixelRange | None) -> Image.Image:
    values = np.asarray(image)
    tags = getattr(image, "tag_v2", None)
    if image.mode == "I" and tags and tags.get(ExifTags.Base.SampleFormat, (1,))[0] == 1:
        values = values.view(np.uint32)  # Pillow reads an unsigned TIFF as signed.
    low, high, white = values.min(), values.max(), 2**bits - 1
    if np.isnan(high):
        raise UnknownRangeError("some of its pixels are NaN")
    if pixel_range is None:
        span = f"from {low!s} to {high!s}"
        if image.mode == "F":
            raise _ask(f"its pixels are floats {span}, whose range is unknown", "0,1")
        if low < 0 or high > white:
            raise _ask(f"its values run {span}, outside 0 to {white}", f"{low},{high}")
        if 0 < high <= white >> _UNUSED_BITS:
            fitting = 2 ** max(8, int(high).bit_length()) - 1
            raise _ask(f"its values reach only {high} of {white}, so it is black", f"0,{fitting}")
        pixel_range = 0, white
    levels = np.interp(values, pixel_range, (0, 256))
    return Image.fromarray(levels.clip(max=255, out=levels).astype(np.uint8))


def _check_colour(image: Image.Image, pixel_range: PixelRange | None) -> None:
    """Refuses 16-bit colour that needs its lower byte, since Pillow keeps only the upper one."""
    if pixel_range == (0, 65535):
        return
    pixels, dark = np.asarray(image), 255 >> _UNUSED_BITS
    drawn_in_alpha = image.mode == "RGBA" and np.ptp(pixels[..., 3]) > dark
    if pixel_range or (pixels[..., :3].max() <= dark and not drawn_in_alpha):
        raise UnknownRangeError(
            "it has 16-bit colour, of which only the upper 8 bits are read, and "
            f"{'--pixel_range needs the rest' if pixel_range else 'those are black'}; "
            "save it with 8 bits, or pass --pixel_range=0,65535 if that is its range"
        )


def _ask(cause: str, example: str) -> UnknownRangeError:
    return UnknownRangeError(
        f"{cause}; pass the values of black and white, such as --pixel_range={example}"
    )
