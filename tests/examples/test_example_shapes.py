"""Telling classes from splits, wrappers and stray folders by the shape of the tree."""

import re
import shlex

import pytest
from example_files import write_files
from example_runs import load
from resnet50 import data, folder
from resnet50.messages import RunError

PETS = ["cats", "dogs"]


def tree(root, *folders, files=()):
    """Four images in each folder."""
    names = [f"{name}/{n}.png" for name in folders for n in range(4)]
    return write_files(root, dict.fromkeys([*names, *files], b""))


def pets(*parents):
    return [f"{parent}/{name}" for parent in parents for name in PETS]


def advice(root, cause):
    """The flags in the refusal, as a shell would split them."""
    with pytest.raises(RunError, match=cause) as caught:
        data.load(root)
    found = re.findall(r"--\w+(?:='[^']*'|=[^\s,]*)?", str(caught.value))
    return shlex.split(" ".join(found))


@pytest.mark.parametrize(
    ("train", "other"),
    [
        ("training_set", "test_set"),
        ("Train Data", "Test Data"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("archive/training_set", "archive/test"),
        ("apprentissage", "épreuve"),
    ],
)
def test_splits_of_any_name_are_refused_and_the_advice_reads_them(tmp_path, train, other):
    root = tree(tmp_path, *pets(train, other))
    *as_splits, as_classes = advice(root, r"same names \(cats, dogs")

    source = load(*as_splits)
    assert source.class_names == PETS
    assert (source.train.origin, source.validation.origin) == (str(root / train), str(root / other))
    assert source.train.labels.tolist() == source.validation.labels.tolist() == [0] * 4 + [1] * 4
    names = {path.removeprefix("archive/").split("/")[0] for path in (train, other)}
    assert load(f"--data_dir={root}", as_classes).class_names == sorted(names)


@pytest.mark.parametrize(
    ("folders", "validation"),
    [
        (pets("seg_train"), "a held-out"),
        (pets("a/b/c"), "a held-out"),
        (pets("train/train", "test/test"), "test/test"),
        (pets("archive/train", "archive/val", "__MACOSX/archive/train"), "archive/val"),
        ([*pets("train"), "val/cats/more"], "val"),
    ],
)
def test_a_folder_that_only_wraps_another_is_looked_through(tmp_path, folders, validation):
    source = data.load(tree(tmp_path, *folders, files=["README.txt"]))
    assert source.class_names == PETS
    assert source.validation.origin.removeprefix(f"{tmp_path}/").startswith(validation)


@pytest.mark.parametrize(
    ("folders", "cause"),
    [
        ([*pets("seg_train/seg_train"), "seg_pred/seg_pred"], "holds most of the images"),
        ([*pets("labelled"), "unlabelled"], "holds most of the images"),
        ([*PETS, *pets("holdout")], "names of the folders beside it"),
    ],
)
def test_one_split_among_other_folders_is_refused(tmp_path, folders, cause):
    root = tree(tmp_path, *folders)
    assert load(f"--data_dir={root}", advice(root, cause)[0]).class_names == PETS


def test_splits_without_labels_are_no_classes(tmp_path):
    root = tree(tmp_path, "train_images", "test_images")
    assert f"--data_dir={root / 'train_images'}" in advice(root, "differ in name only as splits do")


def test_a_class_called_train_may_have_subfolders(tmp_path):
    root = tree(tmp_path, "car", "plane", "ship", "train/diesel", "train/steam")
    as_split, as_class = advice(root, "may be the training set, or a class")
    assert load(as_split).class_names == ["diesel", "steam"]
    assert load(f"--data_dir={root}", as_class).class_names == ["car", "plane", "ship", "train"]


@pytest.mark.parametrize("inside", ["", "train/"])
@pytest.mark.parametrize(
    "files",
    [
        ["runs/first/plot.png"],
        ["runs/plot.png", "runs/best.pt", "runs/results.csv"],
        [*(f"out/detect/{n}.jpg" for n in range(5)), "out/detect/weights/best.pt"],
        ["logs/events.out"],
    ],
)
def test_a_folder_unlike_the_classes_is_refused(tmp_path, inside, files):
    tree(tmp_path / inside, *PETS, files=files)
    ignore = advice(tmp_path, f"{files[0].split('/')[0]} (may be no class|holds no images)")[0]
    assert load(f"--data_dir={tmp_path}", ignore).class_names == PETS


@pytest.mark.parametrize("model_dir", ["runs", "runs/first", "cats/results"])
def test_the_trainers_own_results_change_nothing(tmp_path, model_dir):
    before = data.load(tree(tmp_path, *PETS)).train.checksum()
    with folder.claimed(tmp_path / model_dir) as claimed:
        for written in ([], ["checkpoint-2.npz", "history.csv", "curves.png"]):
            write_files(claimed, dict.fromkeys(written, b""))
            source = data.load(tmp_path)
            assert (source.class_names, source.train.checksum()) == (PETS, before)


@pytest.mark.parametrize(
    ("folders", "files"),
    [
        (["cats/siamese", "cats/other", "dogs/pug", "dogs/other"], []),
        (["cats/images", "dogs/images"], ["cats/boxes.txt", "dogs/boxes.txt"]),
        (["cats", "dogs/2019"], []),
        (["cats", "cats/a", "cats/b", "dogs/pug", "dogs/husky"], []),
        (["cats"], ["dogs/0.png", "dogs/1.png", "dogs/notes.txt"]),
        (["cats", "dogs"], [f"{name}/{sub}/0.png" for name in PETS for sub in "ab"]),
        ([f"{parent}/{sub}" for parent in pets("train") for sub in ("day", "night")], []),
        (["train/cats", *pets("val")], ["train/dogs/rare/0.png"]),
    ],
)
@pytest.mark.parametrize("with_validation", [True, False])
def test_classes_may_differ_and_have_subfolders(tmp_path, folders, files, with_validation):
    source = data.load(tree(tmp_path, *folders, files=files), with_validation=with_validation)
    assert source.class_names == PETS
    assert "2 classes (cats, dogs)" in source.describe()


def test_a_named_validation_folder_wins_and_must_hold_classes(tmp_path):
    root = tree(tmp_path, *pets("train", "val", "mine"))
    flags = (f"--data_dir={root}", f"--validation_dir={root / 'mine'}")
    assert load(*flags).validation.origin == str(root / "mine")
    (root / "mine").rename(root / "gone")
    with pytest.raises(RunError, match=r"--validation_dir .*mine does not exist"):
        load(*flags)
    with pytest.raises(RunError, match="test holds no class folders"):
        load(f"--data_dir={root}", f"--validation_dir={tree(root, 'test') / 'test'}")
