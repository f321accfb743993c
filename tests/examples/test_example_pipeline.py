"""The batches that are made of a data set."""

import numpy as np
import pytest
import tensorflow as tf
from example_files import (
    ORANGE,
    encode,
    raw_png,
    saved,
    write_files,
    write_folders,
    write_idx,
    write_records,
)
from example_runs import load
from resnet50 import data
from resnet50.data.pipeline import Pipeline
from resnet50.data.source import StoredImage
from resnet50.messages import RunError

MEANS = np.array([123.68, 116.78, 103.94])


def pipeline(root, batch_size=4, image_size=8, seed=0):
    return Pipeline(data.load(root), image_size, batch_size, seed)


def first(batches):
    return next(batches.as_numpy_iterator())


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

    for images, labels, *_ in (first(batches.train_batches()), first(batches.validation_batches())):
        np.testing.assert_allclose(images + MEANS, np.full((4, 8, 8, 3), ORANGE), atol=4)
        assert sorted(labels) == [0, 0, 1, 1]
    assert not batches.unreadable().any()


def test_bad_images_are_skipped_counted_and_named_once(tmp_path, capsys):
    bad = {"train/cat/cut.jpg": encode("JPEG")[:200], "val/dog/text.png": b"hello"}
    root = write_files(write_folders(tmp_path), bad)
    (root / "train/dog/dangling.png").symlink_to("nowhere")
    batches = pipeline(root, batch_size=8)

    images, _ = first(batches.train_batches())
    np.testing.assert_allclose(images + MEANS, np.full((8, 8, 8, 3), ORANGE), atol=4)
    _, labels, weights = first(batches.validation_batches())
    assert labels[weights == 1].tolist() == [0, 1]
    assert batches.unreadable().sum() == 3
    warnings = capsys.readouterr().err
    assert [warnings.count(name) for name in (*bad, "dangling.png")] == [1, 1, 1]


def test_a_split_with_no_readable_image_is_refused(tmp_path):
    write_files(write_folders(tmp_path), {"val/cat/0.png": b"", "val/dog/0.png": b""})
    with pytest.raises(RunError, match=r"none of the images in .*val can be read"):
        pipeline(tmp_path)


def test_a_class_with_no_readable_image_is_refused(tmp_path):
    write_files(write_folders(tmp_path), {"train/dog/0.png": b"", "train/dog/1.jpg": b"?"})
    with pytest.raises(RunError, match=r"none of the images of class 'dog' in .*train can be read"):
        pipeline(tmp_path)


def test_images_that_vanish_end_the_endless_batches(tmp_path):
    batches = pipeline(write_folders(tmp_path))
    (tmp_path / "train").rename(tmp_path / "gone")
    with pytest.raises(tf.errors.OpError):
        first(batches.train_batches())
    with pytest.raises(RunError, match="none of the images"):
        batches.check_readable()


def test_an_image_that_comes_back_is_read_again(tmp_path):
    batches = pipeline(write_folders(tmp_path))
    (tmp_path / "train/dog").rename(tmp_path / "away")
    assert first(batches.train_batches())[1].tolist() == [0] * 4
    (tmp_path / "away").rename(tmp_path / "train/dog")
    assert sorted(first(batches.train_batches())[1]) == [0, 0, 1, 1]


def test_records_give_their_pixels_and_labels(tmp_path):
    images, labels, _ = first(pipeline(write_records(tmp_path), batch_size=2).validation_batches())
    np.testing.assert_allclose(images + MEANS, np.full((2, 8, 8, 3), ORANGE), atol=4)
    assert labels.tolist() == [2, 0]


def test_a_set_smaller_than_a_batch_fills_it_with_matching_labels(tmp_path):
    images, labels = first(pipeline(write_idx(tmp_path), batch_size=12).train_batches())
    assert np.bincount(labels).tolist() == [3, 6, 3]
    expected = np.multiply.outer(labels, np.full((8, 8, 3), 50))
    np.testing.assert_allclose(images + MEANS, expected, atol=1e-3)


def test_crops_vary_and_follow_the_seed(tmp_path):
    noise = saved(np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8))
    write_files(write_folders(tmp_path), {"train/cat/0.png": noise, "train/dog/0.png": noise})
    one, again, other = (first(pipeline(tmp_path, seed=s).train_batches())[0] for s in (1, 1, 2))
    np.testing.assert_array_equal(one, again)
    assert not np.array_equal(one, other)
    assert len({image.tobytes() for image in one}) > 2


@pytest.fixture
def noisy(tmp_path):
    """Seven training images of noise, one of them corrupt. Class k is red at level 100 k."""
    random = np.random.default_rng(0)
    files = {"train/0/corrupt.png": b"?"}
    for split, count in (("train", 6), ("val", 3)):
        for index in range(count):
            pixels = random.integers(0, 256, (20, 30, 3), np.uint8)
            pixels[..., 0] = 100 * (index % 3)
            files[f"{split}/{index % 3}/{index}.png"] = saved(pixels)
    return write_files(tmp_path, files)


def take(batches, count):
    """Images and labels, each stacked over `count` steps."""
    return [np.stack(part) for part in zip(*batches.take(count).as_numpy_iterator(), strict=True)]


def test_a_resumed_stream_goes_on_where_it_stopped(noisy):
    images, labels = take(pipeline(noisy).train_batches(), 6)
    resumed, _ = take(pipeline(noisy).train_batches(first_step=3), 3)
    np.testing.assert_array_equal(resumed, images[3:])
    # The corrupt image's replacement comes with its own label.
    np.testing.assert_allclose(images[:, :, 0, 0, 0] + MEANS[0], 100 * labels, atol=0.1)


def test_each_epoch_holds_each_image_once_in_a_new_order(tmp_path):
    root = write_idx(tmp_path, train=range(6))
    _, epochs = take(pipeline(root, batch_size=6).train_batches(), 3)
    assert np.sort(epochs).tolist() == [list(range(6))] * 3
    assert len({epoch.tobytes() for epoch in epochs}) == 3


def test_two_workers_share_out_one_workers_batches(noisy):
    whole, _ = take(pipeline(noisy).train_batches(first_step=1), 3)
    for rank in range(2):
        shard = tf.distribute.InputContext(2, rank, 2)
        own, _ = take(pipeline(noisy).train_batches(shard, first_step=1), 3)
        np.testing.assert_array_equal(own, whole[:, rank::2])


@pytest.mark.parametrize("layout", ["stored", "pixels"])
@pytest.mark.parametrize("workers", [2, 4])
def test_uneven_and_empty_validation_shards_take_equal_steps(noisy, layout, workers):
    root = noisy if layout == "stored" else write_idx(noisy / "idx", test=(0, 1, 2))
    batches = pipeline(root, batch_size=workers)
    counted = []
    for rank in range(workers):
        shard = tf.distribute.InputContext(workers, rank, workers)
        _, labels, weights = take(batches.validation_batches(shard), 99)
        assert len(labels) == batches.validation_steps
        counted += labels[weights == 1].tolist()
    assert sorted(counted) == [0, 1, 2]


@pytest.mark.parametrize("replicas", [1, 2])
def test_no_replica_evaluates_a_batch_of_one_image(noisy, replicas):
    batches = Pipeline(data.load(noisy, with_validation=True), 8, replicas, 0, replicas)
    found = list(batches.validation_batches(tf.distribute.InputContext(1, 0, replicas)))
    assert {len(labels) for _, labels, _ in found} == {2}
    assert len(found) == batches.validation_steps * replicas
    images = len(data.load(noisy, with_validation=True).validation.labels)
    assert sum(weights.numpy().sum() for _, _, weights in found) == images


def test_images_are_read_as_they_are_needed(tmp_path, monkeypatch):
    root = write_records(tmp_path, train=(1, 2, 3) * 1000)
    read, original = [], StoredImage.read
    monkeypatch.setattr(StoredImage, "read", lambda image: read.append(image) or original(image))
    first(pipeline(root).train_batches())
    assert 4 <= len(read) < 300


def test_an_oversized_image_is_skipped_and_named(tmp_path, capsys):
    write_files(write_folders(tmp_path), {"train/cat/huge.png": raw_png(16000, 15000, 8, 2, [])})
    batches = pipeline(tmp_path)
    first(batches.train_batches())
    assert batches.unreadable().sum() == 1
    assert "huge.png: it declares 16000x15000 pixels" in capsys.readouterr().err


def test_evaluation_sees_the_central_224_of_256(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (256, 300, 3), np.uint8)
    write_files(write_folders(tmp_path), {"val/cat/0.png": saved(pixels)})
    images, *_ = first(pipeline(tmp_path, image_size=224).validation_batches())
    np.testing.assert_allclose(images[0] + MEANS, pixels[16:240, 38:262], atol=1e-3)


def test_a_set_of_unknown_range_gets_one_line_and_its_advice_gives_the_picture(tmp_path, capsys):
    names = [f"{name}/{n}.png" for name in "ab" for n in range(3)]
    write_files(tmp_path, dict.fromkeys(names, saved(np.full((9, 9), 800, np.uint16))))
    with pytest.raises(
        RunError, match=r"\.png: its values reach only 800 .* --pixel_range=0,1023$"
    ):
        pipeline(tmp_path)
    assert capsys.readouterr().err == ""

    batches = Pipeline(load(f"--data_dir={tmp_path}", "--pixel_range=0,1023"), 8, 2, 0)
    for images, *_ in (first(batches.train_batches()), first(batches.validation_batches())):
        np.testing.assert_allclose(images + MEANS, np.full((2, 8, 8, 3), 200), atol=1e-3)
