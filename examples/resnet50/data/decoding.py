"""From an encoded image to RGB pixels. The content decides the format, never the file's name."""

import struct

import numpy as np
import tensorflow as tf

_MAX_PIXELS = 200_000_000


class UnreadableImageError(Exception):
    """Says why one image cannot be used."""


def decode(content: bytes) -> np.ndarray:
    """Returns uint8 pixels shaped (height, width, 3). Alpha is dropped."""
    kind = _format(content)
    try:
        height, width = _declared_size(kind, content)
        if height * width > _MAX_PIXELS:
            raise UnreadableImageError(
                f"it declares {width}x{height} pixels, over {_MAX_PIXELS // 10**6} megapixels"
            )
        if kind == "WebP" and not hasattr(tf.io, "decode_webp"):
            raise UnreadableImageError(
                f"TensorFlow {tf.__version__} cannot decode WebP; upgrade it"
            )
        # The WebP decoder only gives the channels that the file has: three or four.
        channels = 0 if kind == "WebP" else 3
        pixels = tf.io.decode_image(content, channels, expand_animations=False).numpy()[..., :3]
        if kind == "BMP":
            pixels = _apply_bmp_palette(content, pixels)
    except (tf.errors.OpError, struct.error, ValueError, IndexError) as fault:
        raise UnreadableImageError(f"it is a corrupt or unsupported {kind} file") from fault
    if pixels.size == 0:
        raise UnreadableImageError("it has no pixels")
    return pixels


def _format(content: bytes) -> str:
    if content.startswith(b"RIFF") and content[8:12] == b"WEBP":
        return "WebP"
    signatures = {"JPEG": b"\xff\xd8\xff", "PNG": b"\x89PNG", "BMP": b"BM", "GIF": b"GIF8"}
    for kind, signature in signatures.items():
        if content.startswith(signature):
            return kind
    raise UnreadableImageError("it is not a JPEG, PNG, BMP, WebP or GIF file")


def _declared_size(kind: str, content: bytes) -> tuple[int, int]:
    """Height and width, from the header alone."""
    if kind == "JPEG":
        height, width, _ = tf.io.extract_jpeg_shape(content).numpy().tolist()
    elif kind == "PNG":
        width, height = struct.unpack_from(">II", content, 16)
    elif kind == "GIF":
        width, height = struct.unpack_from("<HH", content, 6)
    elif kind == "BMP":
        # A negative height means that the top row comes first.
        width, height = map(abs, struct.unpack_from("<ii", content, 18))
    elif content[12:16] == b"VP8X":  # Extended WebP.
        width, height = (int.from_bytes(content[at : at + 3], "little") + 1 for at in (24, 27))
    elif content[12:16] == b"VP8L":  # Lossless WebP.
        (bits,) = struct.unpack_from("<I", content, 21)
        width, height = (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    else:  # Lossy WebP.
        width, height = (side & 0x3FFF for side in struct.unpack_from("<HH", content, 26))
    return height, width


def _apply_bmp_palette(content: bytes, pixels: np.ndarray) -> np.ndarray:
    """TensorFlow returns an 8-bit BMP's palette indices as if they were grey levels."""
    data_start, header_size, bits_per_pixel = struct.unpack_from("<II10xH", content, 10)
    if bits_per_pixel != 8:
        return pixels
    palette_bgrx = np.frombuffer(content[14 + header_size : data_start], np.uint8).reshape(-1, 4)
    return palette_bgrx[:, 2::-1][pixels[..., 0]]
