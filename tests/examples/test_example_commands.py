"""Help and bad commands, which are answered before TensorFlow is imported."""

import json
import re

import pytest
from absl import flags
from example_files import write_idx, write_records
from example_runs import EXAMPLES, both_trainers, parse, start
from resnet50 import flag_table, folder, tf_config
from resnet50.messages import RunError


def only_line(result):
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


@both_trainers
def test_help_lists_the_flags_without_importing_tensorflow(trainer):
    result = start(trainer, "--help", python_flags=["-X", "importtime"])
    assert "--[no]fastnorm" in result.stdout
    assert "absl.app" in result.stderr
    assert "tensorflow" not in result.stderr


def test_the_manual_lists_every_flag():
    manual = (EXAMPLES.parent / "docs/training.md").read_text()
    listed = set(re.findall(r"^\| `--(\w+)` \|", manual, re.MULTILINE))
    assert listed == {flag.name for flag in flags.FLAGS.get_flags_for_module(flag_table)}


@pytest.mark.parametrize(
    ("trainer", "argument", "cause"),
    [
        ("fit", "--dtype=fp8", "--dtype=fp8"),
        ("ctl", "--distribution_strategy=tpu", "--distribution_strategy=tpu"),
        ("fit", "--batch_size=0", "--batch_size=0"),
        ("ctl", "--train_steps=many", "--train_steps=many"),
        ("fit", "--no_such_flag", "no_such_flag"),
        ("ctl", "stray", "unexpected argument 'stray'"),
        ("fit", f"--data_dir={EXAMPLES / 'missing'}", "missing does not exist"),
    ],
)
def test_a_bad_command_gets_one_line(trainer, argument, cause):
    assert cause in only_line(start(trainer, argument))


def test_bad_data_gets_one_line(tmp_path):
    (tmp_path / "empty").mkdir()
    write_records(tmp_path / "labels", train=(1, 0, 3))
    for path in (
        write_records(tmp_path / "records") / "train-00000-of-00001",
        write_idx(tmp_path / "idx") / "train-images-idx3-ubyte",
    ):
        path.write_bytes(path.read_bytes()[:-1])
    causes = {"empty": "is empty", "labels": "out of range", "records": "trunc", "idx": "trunc"}
    for name, cause in causes.items():
        assert cause in only_line(start("fit", f"--data_dir={tmp_path / name}"))


def test_a_model_folder_that_is_a_file_or_in_use_is_refused(tmp_path):
    data = f"--data_dir={write_idx(tmp_path / 'data')}"  # quicker than drawing the synthetic set
    assert "cannot use --model_dir" in only_line(start("ctl", data, f"--model_dir={__file__}"))
    with folder.claimed(tmp_path):
        assert "in use by another run" in only_line(start("ctl", data, f"--model_dir={tmp_path}"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--loss_scale=nan", "--loss_scale must be"),
        ("--loss_scale=big", "--loss_scale must be"),
        ("--batch_size=big", "expected 'auto' or"),
        ("--pixel_range=10", "two rising numbers"),
        ("--pixel_range=9,nan", "two rising numbers"),
        ("--pixel_range=9,0", "two rising numbers"),
        ("--validation_dir=val", "needs --data_dir"),
        ("--data_dir=", "--data_dir is empty"),
        ("--model_dir=gs://bucket/run", "local or mounted folder"),
        ("--label_smoothing=nan", "from 0 to 1"),
        ("--min_top1=76", "from 0 to 1"),
        ("--min_images_per_second=nan", "0 or more"),
        ("--profile_steps=5", "FIRST,LAST"),
        ("--profile_steps=5,4", "FIRST,LAST"),
        ("--enable_xla --run_eagerly", "exclude each other"),
        ("--min_top1=0.5 --skip_eval", "exclude each other"),
        ("--eval_steps=5 --skip_eval", "exclude each other"),
        ("--enable_xla --distribution_strategy=mirrored", "needs --distribution_strategy=off"),
        ("--num_gpus=2", "needs --distribution_strategy=mirrored"),
        ("--memory_limit_mb=4000", "needs --batch_size=auto"),
        ("--single_l2_loss_op --optimizer=adamw", "no L2 term"),
    ],
)
def test_bad_values_and_combinations_are_refused(arguments, cause):
    with pytest.raises(RunError, match=cause):
        parse(*arguments.split())


def config(job="worker", index=0, **cluster):
    return json.dumps({"cluster": cluster, "task": {"type": job, "index": index}})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "needs TF_CONFIG"),
        ("{'cluster'", "not JSON"),
        ("[]", "needs a cluster and a task"),
        ('{"cluster": {"worker": ["a:1"]}}', "needs a cluster and a task"),
        (config(index=1, worker=["a:1"]), "worker 1, is not in its cluster"),
        (config(worker=["a:1"], ps=["b:1"]), "the job 'ps'"),
        (config(worker=["a:1"], chief=["b:1", "c:1"]), "at most one chief"),
        (config(worker=["a", "b"]), "host:port"),
        (config(worker=["a:1", "a:1"]), "a:1 twice"),
    ],
)
def test_a_bad_tf_config_is_refused(monkeypatch, text, cause):
    monkeypatch.setenv("TF_CONFIG", text)
    with pytest.raises(RunError, match=cause):
        tf_config.read("multi_worker_mirrored")


@pytest.mark.parametrize(("job", "index", "rank"), [("chief", 0, 0), ("worker", 1, 2)])
def test_a_named_chief_comes_before_the_workers(monkeypatch, job, index, rank):
    monkeypatch.setenv("TF_CONFIG", config(job, index, worker=["a:1", "b:1"], chief=["c:1"]))
    assert tf_config.read("multi_worker_mirrored") == (rank, 3)
