"""Decoding images, and the batches made of them."""

import io
import struct
import zlib

import numpy as np
import pytest
import tensorflow as tf
from example_files import ORANGE, encode, write_files, write_folders, write_idx, write_records
from PIL import Image
from resnet50 import data
from resnet50.data.decoding import UnreadableImageError, decode
from resnet50.data.pipeline import Pipeline
from resnet50.messages import RunError

MEANS = np.array([123.68, 116.78, 103.94])
needs_webp = pytest.mark.skipif(not hasattr(tf.io, "decode_webp"), reason="no WebP decoder")


def pipeline(root, batch_size=4, image_size=8, seed=0):
    return Pipeline(data.load(root), image_size, batch_size, seed)


def first(batches):
    return next(batches.as_numpy_iterator())


def png(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()


def patched(content, at, replacement):
    return content[:at] + replacement + content[at + len(replacement) :]


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        *(("JPEG", mode) for mode in ("RGB", "L", "CMYK")),
        *(("PNG", mode) for mode in ("RGB", "L", "LA", "RGBA", "P")),
        *(("BMP", mode) for mode in ("RGB", "L", "RGBA", "P")),
        ("GIF", "P"),
        pytest.param("WEBP", "RGB", marks=needs_webp),
    ],
)
def test_every_format_and_mode_decodes_as_pillow_does(kind, mode):
    content = encode(kind, mode)
    expected = np.asarray(Image.open(io.BytesIO(content)).convert("RGB"), float)
    np.testing.assert_allclose(decode(content), expected, atol=4)


@needs_webp
@pytest.mark.parametrize("lossless", [False, True])
def test_webp_alpha_is_dropped(lossless):
    buffer = io.BytesIO()
    Image.new("RGBA", (9, 7), (*ORANGE, 128)).save(buffer, "WEBP", lossless=lossless)
    np.testing.assert_allclose(decode(buffer.getvalue()), np.full((7, 9, 3), ORANGE), atol=4)


def test_webp_without_a_decoder_says_what_to_do(monkeypatch):
    monkeypatch.delattr(tf.io, "decode_webp", raising=False)
    with pytest.raises(UnreadableImageError, match="cannot decode WebP; upgrade"):
        decode(encode("WEBP"))


def oversized_images():
    """Small files whose headers declare 16000 x 15000 pixels."""
    width, height = 16000, 15000
    jpeg = encode("JPEG")
    huge_png = patched(encode("PNG"), 16, struct.pack(">II", width, height))
    extended = b"".join((side - 1).to_bytes(3, "little") for side in (width, height))
    lossless = struct.pack("<I", width - 1 | (height - 1) << 14)
    return {
        "jpeg": patched(jpeg, jpeg.index(b"\xff\xc0") + 5, struct.pack(">HH", height, width)),
        "png": patched(huge_png, 29, struct.pack(">I", zlib.crc32(huge_png[12:29]))),
        "bmp": patched(encode("BMP"), 18, struct.pack("<ii", width, -height)),
        "gif": patched(encode("GIF"), 6, struct.pack("<HH", width, height)),
        "lossy webp": patched(encode("WEBP"), 26, struct.pack("<HH", width, height)),
        "lossless webp": patched(encode("WEBP", lossless=True), 21, lossless),
        "extended webp": patched(encode("WEBP", xmp=b"note"), 24, extended),
    }


@pytest.mark.parametrize("name", oversized_images())
def test_over_200_megapixels_is_refused_before_decoding(monkeypatch, name):
    monkeypatch.setattr(tf.io, "decode_image", lambda *_, **__: pytest.fail("it was decoded"))
    with pytest.raises(UnreadableImageError, match="16000x15000 pixels, over 200 megapixels"):
        decode(oversized_images()[name])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "BMP", "GIF", "WEBP"])
@pytest.mark.parametrize("kept", [0, 13, 40])
def test_a_truncated_image_is_unreadable(kind, kept):
    with pytest.raises(UnreadableImageError):
        decode(encode(kind)[:kept])


def test_a_messy_folder_gives_a_clean_folders_batches(tmp_path):
    messy = {
        "cat/é [1].JPEG": encode("JPEG", "CMYK"),
        "cat/really a png.jpg": encode("PNG", "RGBA"),
        "dog/one pixel.bmp": encode("BMP", size=(1, 1)),
        "dog/sliver.png": encode(size=(90, 1)),
    }
    for split in ("train", "val"):
        write_files(tmp_path / split, messy)
    batches = pipeline(tmp_path)

    for images, labels in (first(batches.train_batches()), first(batches.validation_batches())):
        np.testing.assert_allclose(images + MEANS, np.full((4, 8, 8, 3), ORANGE), atol=4)
        assert sorted(labels) == [0, 0, 1, 1]
    assert batches.skipped == 0


def test_bad_images_are_skipped_counted_and_named_once(tmp_path, capsys):
    bad = {"train/cat/cut.jpg": encode("JPEG")[:200], "val/dog/text.png": b"hello"}
    root = write_files(write_folders(tmp_path), bad)
    (root / "train/dog/dangling.png").symlink_to("nowhere")
    batches = pipeline(root, batch_size=8)

    assert sorted(first(batches.train_batches())[1]) == [0] * 4 + [1] * 4
    assert first(batches.validation_batches())[1].tolist() == [0, 1]
    assert batches.skipped == 3
    warnings = capsys.readouterr().err
    assert [warnings.count(name) for name in (*bad, "dangling.png")] == [1, 1, 1]


def test_a_split_with_no_readable_image_is_refused(tmp_path):
    write_files(write_folders(tmp_path), {"val/cat/0.png": b"", "val/dog/0.png": b""})
    with pytest.raises(RunError, match=r"none of the images in .*val can be read"):
        pipeline(tmp_path)


def test_images_that_vanish_end_the_endless_batches(tmp_path):
    batches = pipeline(write_folders(tmp_path))
    (tmp_path / "train").rename(tmp_path / "gone")
    with pytest.raises(tf.errors.OpError):
        first(batches.train_batches())
    with pytest.raises(RunError, match="none of the images"):
        batches.check_readable()


def test_records_give_their_pixels_and_labels(tmp_path):
    images, labels = first(pipeline(write_records(tmp_path)).validation_batches())
    np.testing.assert_allclose(images + MEANS, np.full((2, 8, 8, 3), ORANGE), atol=4)
    assert labels.tolist() == [2, 0]


def test_a_set_smaller_than_a_batch_fills_it_with_matching_labels(tmp_path):
    images, labels = first(pipeline(write_idx(tmp_path), batch_size=12).train_batches())
    assert np.bincount(labels).tolist() == [3, 6, 3]
    expected = np.multiply.outer(labels, np.full((8, 8, 3), 50))
    np.testing.assert_allclose(images + MEANS, expected, atol=1e-3)


def test_crops_vary_and_follow_the_seed(tmp_path):
    noise = png(np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8))
    write_files(write_folders(tmp_path), {"train/cat/0.png": noise, "train/dog/0.png": noise})
    one, again, other = (first(pipeline(tmp_path, seed=s).train_batches())[0] for s in (1, 1, 2))
    np.testing.assert_array_equal(one, again)
    assert not np.array_equal(one, other)
    assert len({image.tobytes() for image in one}) > 2


def test_evaluation_sees_the_central_224_of_256(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (256, 300, 3), np.uint8)
    write_files(write_folders(tmp_path), {"val/cat/0.png": png(pixels)})
    images, _ = first(pipeline(tmp_path, image_size=224).validation_batches())
    np.testing.assert_allclose(images[0] + MEANS, pixels[16:240, 38:262], atol=1e-3)
