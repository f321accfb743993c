"""From a file's bytes to its picture, or to the reason why there is none."""

import io
import struct
import subprocess
import sys

import numpy as np
import pytest
from example_files import ORANGE, encode, raw_png, saved
from PIL import ExifTags, Image
from resnet50.data.decoding import UnreadableImageError, decode
from tiny_trainer import EXAMPLES


def patched(content, at, replacement):
    return content[:at] + replacement + content[at + len(replacement) :]


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        *(("JPEG", mode) for mode in ("RGB", "L", "CMYK")),
        *(("PNG", mode) for mode in ("RGB", "L", "LA", "RGBA", "P")),
        *(("BMP", mode) for mode in ("RGB", "L", "RGBA", "P")),
        ("GIF", "P"),
        *(("TIFF", mode) for mode in ("RGB", "L", "CMYK")),
        *((kind, "RGB") for kind in ("WEBP", "AVIF", "JPEG2000", "PPM")),
    ],
)
def test_every_format_and_mode_gives_its_colour(kind, mode):
    colour = [round(np.dot(ORANGE, (0.299, 0.587, 0.114)))] * 3 if mode[0] == "L" else ORANGE
    np.testing.assert_allclose(decode(encode(kind, mode)), np.full((18, 24, 3), colour), atol=4)


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_sixteen_bit_grey_is_scaled_and_not_clipped(kind):
    content = saved(np.array([[0, 0x4000, 0xFFFF]], np.uint16), kind)
    assert decode(content)[0, :, 0].tolist() == [0, 64, 255]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, 1), (8, 3)])
def test_a_photograph_is_turned_upright(kind, orientation, turns):
    upright = np.zeros((32, 16, 3), np.uint8)
    upright[:16] = 200
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    content = saved(np.rot90(upright, turns), kind, exif=exif, lossless=True)
    np.testing.assert_allclose(decode(content), upright, atol=4)


@pytest.mark.parametrize("lossless", [False, True])
def test_a_uniform_alpha_is_dropped(lossless):
    buffer = io.BytesIO()
    Image.new("RGBA", (9, 7), (*ORANGE, 128)).save(buffer, "WEBP", lossless=lossless)
    np.testing.assert_allclose(decode(buffer.getvalue()), np.full((7, 9, 3), ORANGE), atol=4)


def oversized_images(width=16000, height=15000):
    """Small files whose headers declare this size."""
    jpeg, progressive = encode("JPEG"), encode("JPEG", progressive=True)
    jpeg_size = struct.pack(">HH", height, width)
    extended = b"".join((side - 1).to_bytes(3, "little") for side in (width, height))
    animated = encode("WEBP", save_all=True, append_images=[Image.new("RGB", (24, 18))])
    lossless = struct.pack("<I", width - 1 | (height - 1) << 14)
    return {
        "jpeg": patched(jpeg, jpeg.index(b"\xff\xc0") + 5, jpeg_size),
        "progressive jpeg": patched(progressive, progressive.index(b"\xff\xc2") + 5, jpeg_size),
        "png": raw_png(width, height, 8, 2, []),
        "bmp": patched(encode("BMP"), 18, struct.pack("<ii", width, -height)),
        "gif": patched(encode("GIF"), 6, struct.pack("<HH", width, height)),
        "lossy webp": patched(encode("WEBP"), 26, struct.pack("<HH", width, height)),
        "lossless webp": patched(encode("WEBP", lossless=True), 21, lossless),
        "animated webp": patched(animated, 24, extended),
    }


@pytest.mark.parametrize("name", oversized_images())
def test_over_200_megapixels_is_refused_before_decoding(monkeypatch, name):
    content = oversized_images()[name]
    monkeypatch.setattr(Image.Image, "load", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(UnreadableImageError, match="16000x15000 pixels, over 200 megapixels"):
        decode(content)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "BMP", "GIF", "WEBP"])
@pytest.mark.parametrize("kept", [0, 13, 40])
def test_a_truncated_image_is_unreadable(kind, kept):
    with pytest.raises(UnreadableImageError):
        decode(encode(kind)[:kept])


@pytest.mark.parametrize(
    ("kind", "dtype", "black", "white", "cause"),
    [
        ("PNG", "uint16", 0, 255, "reach only 255 of 65535"),
        ("PNG", "uint16", 0, 1023, "reach only 1023 of 65535"),
        ("TIFF", ">u2", 0, 4095, "reach only 4095 of 65535"),
        ("TIFF", "int32", 0, 255, "reach only 255 of 65535"),
        ("TIFF", "int32", 0, 1023, "reach only 1023 of 65535"),
        ("JPEG2000", "uint16", 0, 1023, "reach only 1023 of 65535"),
        ("PPM", "uint16", 0, 1023, "reach only 1023 of 65535"),
        ("TIFF", "int32", -1024, 3071, "from -1024 to 3071, outside"),
        ("TIFF", "int32", 0, 2**24 - 1, "from 0 to 16777215, outside"),
        ("TIFF", "float32", 0, 1, "floats"),
    ],
)
def test_an_unknown_range_is_asked_for_and_then_used(kind, dtype, black, white, cause):
    content = saved(np.array([[black, black + 0.26 * (white - black), white]]).astype(dtype), kind)
    with pytest.raises(UnreadableImageError, match=f"{cause}.* --pixel_range={black},{white}$"):
        decode(content)
    assert decode(content, (black, white)).tolist() == [[[0] * 3, [66] * 3, [255] * 3]]


def test_a_range_clips_what_is_outside_it_and_leaves_8_bit_images_alone():
    assert decode(saved(np.array([[5, 900]], np.uint16)), (10, 20))[0, :, 0].tolist() == [0, 255]
    assert decode(encode(), (0, 1023))[0, 0].tolist() == list(ORANGE)


def test_nan_is_named_and_a_black_frame_is_black():
    with pytest.raises(UnreadableImageError, match="NaN"):
        decode(saved(np.array([[0, np.nan]], np.float32), "TIFF"), (0, 1))
    assert decode(saved(np.zeros((1, 1), np.uint16))).tolist() == [[[0, 0, 0]]]


def retagged(tiff, tag, old, new):
    before, after = (struct.pack("<HHIH", tag, 3, 1, value) for value in (old, new))
    assert tiff.count(before) == 1
    return tiff.replace(before, after)


def test_a_tiffs_own_depth_and_sign_are_followed():
    packed = saved(np.frombuffer(bytes.fromhex("400fff00"), "<u2").reshape(1, 2), "TIFF")
    twelve_bits = retagged(packed, ExifTags.Base.BitsPerSample, 16, 12)
    assert decode(twelve_bits)[0, :, 0].tolist() == [64, 255]
    signed = saved(np.array([[2**30, -1]], np.int32), "TIFF")
    unsigned = retagged(signed, ExifTags.Base.SampleFormat, 2, 1)
    assert decode(unsigned, (0, 2**32 - 1))[0, :, 0].tolist() == [64, 255]


def deep_colour(*pixels):
    colour_type = {2: 4, 3: 2, 4: 6}[len(pixels[0])]
    return raw_png(len(pixels), 1, 16, colour_type, [np.array(pixels, ">u2").tobytes()])


@pytest.mark.parametrize("pixel", [(255, 9, 0), (1023, 9, 0, 65535), (1023, 1023)])
@pytest.mark.parametrize("pixel_range", [None, (0, 1023)])
def test_small_values_in_16_bit_colour_are_named(pixel, pixel_range):
    with pytest.raises(UnreadableImageError, match=r"16-bit colour.*save it with 8 bits"):
        decode(deep_colour(pixel), pixel_range)


def test_16_bit_colour_of_full_range_gives_its_picture():
    assert decode(deep_colour((0xFFFF, 0x4000, 0))).tolist() == [[[255, 64, 0]]]
    assert decode(deep_colour((0x300, 0, 0)), (0, 65535)).tolist() == [[[3, 0, 0]]]
    assert decode(deep_colour((0, 0xFFFF), (0, 0)))[0, :, 0].tolist() == [0, 255]


@pytest.mark.parametrize(("ink", "ground"), [(0, 255), (255, 0)])
@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        ("PNG", "RGBA"),
        ("PNG", "LA"),
        ("TIFF", "RGBA"),
        ("WEBP", "RGBA"),
        ("PNG", "P"),
        ("GIF", "P"),
    ],
)
def test_ink_shows_on_a_transparent_ground(kind, mode, ink, ground):
    stroke, buffer = np.eye(8, dtype=np.uint8), io.BytesIO()
    if mode == "P":
        image = Image.fromarray(stroke)
        image.putpalette([ink] * 6)
        image.save(buffer, kind, transparency=0, optimize=False)
    else:
        image = Image.new(mode, (8, 8), (ink,) * len(mode))
        image.putalpha(Image.fromarray(255 * stroke))
        image.save(buffer, kind, lossless=True)
    expected = np.dstack([np.where(stroke, ink, ground)] * 3)
    np.testing.assert_array_equal(decode(buffer.getvalue()), expected)


def test_partial_alpha_blends_and_hidden_colours_stay_hidden():
    pixels = np.array([[(*ORANGE, 255), (0, 0, 0, 51), (9, 200, 9, 0)]], np.uint8)
    assert decode(saved(pixels)).tolist() == [[list(ORANGE), [204] * 3, [255] * 3]]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
@pytest.mark.parametrize(("bits", "colour_type", "row_bytes"), [(1, 0, 1750), (8, 2, 42000)])
def test_196_megapixels_take_under_1_5_gb_in_several_threads(bits, colour_type, row_bytes):
    rows = [b"\xff" * row_bytes] * 7000 + [bytes(row_bytes)] * 7000
    script = """
import re, sys
from concurrent.futures import ThreadPoolExecutor
from resnet50.data.decoding import decode
for pixels in ThreadPoolExecutor(3).map(decode, [sys.stdin.buffer.read()] * 3):
    assert (pixels[0].min(), pixels[-1].max(), pixels[:, 0].mean()) == (255, 0, 127.5)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    peak_kib = subprocess.check_output(
        [sys.executable, "-c", script],
        input=raw_png(14000, 14000, bits, colour_type, rows),
        cwd=EXAMPLES,
    )
    assert 1024 * int(peak_kib) < 1.5e9


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
def test_a_large_photograph_is_shrunk_and_upright(kind):
    upright = np.zeros((6000, 3000), np.uint8)
    upright[:3000] = 200
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    pixels = decode(saved(np.rot90(upright), kind, exif=exif))
    assert pixels.shape == (3000, 1500, 3)
    np.testing.assert_allclose(pixels[:, 0, 0], upright[::2, 0], atol=4)


@pytest.mark.parametrize("name", ["bmp", "gif", "lossy webp", "lossless webp", "progressive jpeg"])
def test_costlier_formats_are_refused_over_50_megapixels(monkeypatch, name):
    content = oversized_images(8000, 7000)[name]
    monkeypatch.setattr(Image.Image, "load", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(UnreadableImageError, match="8000x7000 pixels, over 50 megapixels"):
        decode(content)


def test_a_thread_of_pixels_is_refused():
    with pytest.raises(UnreadableImageError, match="over 100,000 on a side"):
        decode(raw_png(1, 100_001, 8, 0, [b"\0"] * 100_001))
