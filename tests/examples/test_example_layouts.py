"""Recognising, indexing and refusing data sets."""

import gzip
import os
import shutil
import unicodedata

import numpy as np
import pytest
from example_files import (
    encode,
    example,
    idx_bytes,
    write_files,
    write_folders,
    write_idx,
    write_records,
    write_shard,
)
from example_runs import load
from resnet50 import data
from resnet50.messages import RunError

IMAGES = "train-images-idx3-ubyte"
SHARD = "train-00000-of-00001"


def refusal(root):
    with pytest.raises(RunError) as caught:
        data.load(root)
    return str(caught.value)


@pytest.mark.parametrize("validation", ["val", "validation"])
def test_odd_names_are_read_and_litter_is_not(tmp_path, validation):
    root = write_folders(tmp_path / "my [data]", validation)
    wanted = ["a b.JPEG", "[1] (copy).bmp", "été.webp", "nested/x.jpg"]
    litter = [".DS_Store", "._0.png", "Thumbs.db", "notes.txt", ".cache/0.png"]
    write_files(root / "train/cat", dict.fromkeys(wanted + litter, b""))
    write_files(root, dict.fromkeys(["train/.DS_Store", "train/.git/a.png", "train-1.csv"], b""))

    source = data.load(root)

    expected = {f"cat/{name}" for name in wanted} | {"cat/0.png", "dog/0.png"}
    assert {image.path for image in source.train.images} == {
        str(root / "train" / name) for name in expected
    }
    assert source.train.labels.tolist() == [0, 0, 0, 0, 0, 1]
    assert source.validation.labels.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("train", "others"),
    [
        ("Train", ["Test"]),
        ("train", ["valid"]),
        ("train", ["test"]),
        ("TRAINING", ["Validation", "test"]),
        ("train", ["dev", "test"]),
    ],
)
def test_splits_are_found_by_their_usual_names(tmp_path, train, others):
    names = [f"{split}/{name}/0.png" for split in (train, *others) for name in "ab"]
    source = data.load(write_files(tmp_path, dict.fromkeys(names, b"")))
    assert (source.train.origin, source.class_names) == (str(tmp_path / train), ["a", "b"])
    assert source.describe().endswith(f"2 for validation, from {tmp_path / others[0]}")


def paths(split, root):
    return {os.path.relpath(image.path, root) for image in split.images}


@pytest.mark.parametrize(
    ("inside", "extra"), [("", []), ("train/", []), ("train/", ["test/unlabelled.png"])]
)
def test_with_no_validation_folder_a_tenth_of_each_class_is_held_out(tmp_path, inside, extra):
    counts = {"ant": 40, "bee": 3, "train": 1}  # a class may have a split's name
    names = [f"{inside}{name}/{n}.png" for name, count in counts.items() for n in range(count)]
    here, there = (write_files(tmp_path / n, dict.fromkeys(names + extra, b"")) for n in "12")
    source = data.load(here)
    kept, held = paths(source.train, here), paths(source.validation, here)

    assert source.class_names == list(counts)
    assert source.validation.labels.tolist() == [0, 0, 0, 0, 1]
    assert sorted([*kept, *held]) == sorted(names)
    assert held == paths(data.load(there).validation, there)
    assert "a held-out 10%" in source.describe()
    assert paths(data.load(here, with_validation=False).train, here) == set(names)


def test_links_and_rarer_formats_are_read_and_the_rest_is_counted(tmp_path, capsys):
    root = write_folders(tmp_path / "data")
    wanted = ["a.jfif", "b.tif", "c.TIFF", "d.avif", "e.ppm"]
    write_files(root / "train/cat", dict.fromkeys([*wanted, "f.heic", "g.txt", "h.txt"], b""))
    write_files(tmp_path, {"more/1.png": b"", "hens/2.png": b"", "data/val/loose.png": b""})
    (root / "train/dog/more").symlink_to(tmp_path / "more")
    (root / "train/hen").symlink_to(tmp_path / "hens")
    (tmp_path / "more/loop").symlink_to(root / "train/dog")

    source = data.load(root)

    expected = {"cat/0.png", "dog/0.png", "dog/more/1.png", "hen/2.png"}
    assert paths(source.train, root / "train") == expected | {f"cat/{name}" for name in wanted}
    assert source.skipped_files == 5
    assert "2 .txt, 1 .heic, 1 other, 1 .png" in capsys.readouterr().err


@pytest.mark.parametrize("link", ["train/hen", "val/hen", "train/cat/more", "validation"])
def test_a_link_to_a_missing_folder_is_refused(tmp_path, link):
    root = write_folders(tmp_path, "test")
    write_files(root, {"val/cat/0.png": b""} if link.startswith("val/") else {})
    (root / link).symlink_to("unmounted")
    assert f"{link} is a link to unmounted, which does not exist" in refusal(root)
    if link.startswith("val"):
        assert data.load(root, with_validation=False).class_names == ["cat", "dog"]


def test_validation_classes_take_the_training_sets_numbers(tmp_path):
    composed, decomposed = (unicodedata.normalize(form, "zèbre") for form in ("NFC", "NFD"))
    names = ["train/ant", "train/bee", f"train/{composed}", f"val/{decomposed}"]
    source = data.load(write_files(tmp_path, {f"{name}/0.png": b"" for name in names}))
    assert source.num_classes == 3
    assert source.validation.labels.tolist() == [2]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ([], "is empty"),
        (["readme.txt"], "holds no class folders"),
        (["train/0.png"], "holds no class folders"),
        (["train/a/0.png", "train/b/0.txt", "val/a/0.png"], "train/b holds no images"),
        (["train/a/0.png", "val/a/0.png"], "one class"),
        (["train/a/0.png", "train/b/0.png", "val/0.png"], "val holds no class folders"),
        (["train/a/0.png", "train/b/0.png", "val/a/0.txt"], "val holds no images"),
        (["train/a/0.png", "train/b/0.png", "val/c/0.png"], "'c', which the training set lacks"),
        (["a/0.png", "b/0.png"], "too few images to hold any out"),
        (["val/a/0.png", "test/a/0.png"], "holds no class folders"),
        (["learn/a/0.png", "learn/b/0.png", "test/a/0.png"], "may be splits or classes"),
        (["a/0.png", "a/1.png", "test/c/0.png", "test/c/1.png"], "holds no class folders"),
    ],
)
def test_bad_folders_are_refused(tmp_path, names, cause):
    assert cause in refusal(write_files(tmp_path, dict.fromkeys(names, b"")))


def test_a_validation_folder_goes_only_with_class_folders(tmp_path):
    with pytest.raises(RunError, match=r"--validation_dir needs class folders, but .* is IDX"):
        load(f"--data_dir={write_idx(tmp_path)}", f"--validation_dir={tmp_path}")


def test_data_dir_must_be_a_folder(tmp_path):
    assert "does not exist" in refusal(tmp_path / "data")
    (tmp_path / "data").touch()
    assert "is not a folder" in refusal(tmp_path / "data")


@pytest.mark.parametrize(
    ("write", "validation"),
    [(write_folders, "val"), (write_idx, "t10k-*"), (write_records, "validation-*")],
)
def test_validation_data_is_needed_only_to_evaluate(tmp_path, write, validation):
    root = write(tmp_path / "data")
    for path in root.glob(validation):
        shutil.move(path, tmp_path)
    assert "--skip_eval" in refusal(root)
    assert data.load(root, with_validation=False).validation is None


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx_files_are_read(tmp_path, suffix):
    source = data.load(write_idx(tmp_path, suffix=suffix))
    assert (source.layout, source.num_classes) == ("IDX", 3)
    assert source.train.images.shape == (4, 6, 6, 1)
    assert source.train.images[:, 5, 5, 0].tolist() == [0, 50, 100, 50]
    assert source.validation.labels.tolist() == [2, 0]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: b"", "truncated"),
        (lambda content: content[:9], "truncated"),
        (lambda content: content[:-1], "truncated"),
        (lambda content: gzip.compress(content)[:-12], "truncated"),
        (lambda content: content + b"\0", "too long"),
        (lambda content: b"<html>" + content, "not an IDX file"),
        (lambda content: idx_bytes([1, 2, 3, 4]), "expected grey or RGB images"),
        (lambda content: idx_bytes(np.zeros((3, 6, 6))), "one label for each of the 3 images"),
    ],
)
def test_damaged_idx_files_are_refused(tmp_path, damage, cause):
    path = write_idx(tmp_path) / IMAGES
    path.write_bytes(damage(path.read_bytes()))
    message = refusal(tmp_path)
    assert cause in message
    assert IMAGES in message


@pytest.mark.parametrize("nested", [False, True])
def test_records_are_indexed_across_shards(tmp_path, nested):
    images = [encode("JPEG", size=(8 + n, 8)) for n in range(3)]
    folder = tmp_path / "train" if nested else tmp_path
    write_shard(folder / "train-00000-of-00003", [example(2, images[0]), example(1, images[1])])
    write_shard(folder / "train-00001-of-00003", [])
    write_shard(folder / "train-00002-of-00003", [example(1000, images[2])])

    source = data.load(tmp_path, with_validation=False)

    assert (source.layout, source.num_classes) == ("TFRecords", 1000)
    assert source.train.labels.tolist() == [1, 0, 999]
    assert [image.read() for image in source.train.images] == images


@pytest.mark.parametrize("kept", [5, 12, 100, -1])
def test_a_truncated_record_is_refused(tmp_path, kept):
    path = write_records(tmp_path) / SHARD
    path.write_bytes(path.read_bytes()[:kept])
    assert f"{SHARD} is truncated" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        (example(None, b"pixels"), "no int64 feature image/class/label"),
        (b"", "no bytes feature image/encoded"),
        (b"\x0a\x7fshort", "not a tf.train.Example"),
        (b"\xff" * 40, "not a tf.train.Example"),
    ],
)
def test_a_foreign_record_is_refused(tmp_path, payload, cause):
    write_shard(write_records(tmp_path) / SHARD, [payload])
    assert cause in refusal(tmp_path)


@pytest.mark.parametrize(
    ("write", "labels", "culprit"),
    [
        (write_records, {"train": (1, 0, 3)}, 0),
        (write_records, {"train": (1, -7, 3)}, -7),
        (write_records, {"train": (1, 2**40, 3)}, 2**40),
        (write_records, {"validation": (1, 4)}, 4),
        (write_idx, {"test": (0, 3)}, 3),
    ],
)
def test_a_label_out_of_range_is_refused(tmp_path, write, labels, culprit):
    message = refusal(write(tmp_path, **labels))
    assert message.startswith(f"label {culprit} in {tmp_path}")
    assert "out of range" in message


def test_classes_without_images_are_pointed_out(tmp_path, capsys):
    assert data.load(write_idx(tmp_path, train=(0, 2, 5))).num_classes == 6
    assert "3 of them with no training image" in capsys.readouterr().err


def test_synthetic_validation_images_are_held_out():
    source = data.load(None)
    seen = {image.tobytes() for image in source.train.images}
    assert not any(image.tobytes() in seen for image in source.validation.images)
    assert set(source.validation.labels) == set(range(source.num_classes))
