"""Both trainers on two logical CPUs, and on two worker processes."""

import signal

import numpy as np
import pytest
import tensorflow as tf
from example_runs import (
    assert_same_run,
    both_trainers,
    command,
    noise_flags,
    parse,
    prepare,
    start,
    summary_of,
    train_here,
)
from resnet50 import distribution
from resnet50.messages import RunError
from resnet50.tf_config import Task
from tf_support import two_replicas
from workers import run_cluster

slow = pytest.mark.slow


# The reference has nine validation images, so one replica has none in the last batch.
@pytest.mark.parametrize(
    ("trainer", "flags"),
    [
        ("fit", "--steps_per_loop=2"),
        ("ctl", ""),
        pytest.param("fit", "--nofastnorm", marks=slow),
        pytest.param("fit", "--loss_scale=dynamic", marks=slow),
        pytest.param("ctl", "--loss_scale=dynamic --steps_per_loop=2", marks=slow),
        pytest.param("ctl", "--run_eagerly --single_l2_loss_op", marks=slow),
    ],
)
def test_two_synchronized_replicas_equal_one(tmp_path, reference, trainer, flags):
    flags = (*reference.flags, "--sync_batchnorm", *flags.split())
    assert train_here(trainer, tmp_path, *flags, strategy=two_replicas())["replicas"] == 2
    assert_same_run(tmp_path, reference.model_dir)


def test_a_checkpoint_holds_the_mean_of_the_replicas_statistics(tmp_path, reference):
    flags = (*reference.flags, "--checkpoint_steps=1")
    run = prepare(tmp_path, *flags, strategy=two_replicas())
    copies = run.strategy.experimental_local_results(
        run.network.get_layer("stem_norm").moving_mean.value
    )
    for copy, value in zip(copies, (1.0, 3.0), strict=True):
        copy.assign(tf.fill(copy.shape, value))
    with run.supervisor.watching():
        run.supervisor.after_loop(1.0, 1.0, 0.0, 0.0)

    on_one_replica = prepare(tmp_path, *flags).network.get_layer("stem_norm").moving_mean
    for variable in (*copies, on_one_replica):
        np.testing.assert_array_equal(variable.numpy(), np.full(64, 2.0))


def test_the_batch_must_divide_among_the_replicas(tmp_path, reference):
    with pytest.raises(RunError, match="a batch of 7 does not divide among 2 replicas"):
        prepare(tmp_path, *reference.flags, "--batch_size=7", strategy=two_replicas())


def test_more_gpus_than_there_are_is_refused():
    with pytest.raises(RunError, match="--num_gpus=99, but TensorFlow sees"):
        distribution.connect(parse("--distribution_strategy=mirrored", "--num_gpus=99"), Task())


@slow
def test_the_mirrored_flag_takes_every_logical_cpu(tmp_path, reference):
    flags = (
        *reference.flags,
        "--distribution_strategy=mirrored",
        "--num_gpus=0",
        "--sync_batchnorm",
    )
    result = start("fit", f"--model_dir={tmp_path}", *flags, on_tiny=True, env={"TINY_CPUS": "2"})
    assert result.returncode == 0, result.stderr
    assert summary_of(tmp_path)["replicas"] == 2
    assert_same_run(tmp_path, reference.model_dir)


def two_workers(trainer, root, *flags, second_flags=(), second_env=None):
    """Trains into root/run. Returns the two exit statuses, and what each worker printed."""
    flags = (f"--model_dir={root / 'run'}", "--distribution_strategy=multi_worker_mirrored", *flags)
    commands = [command(trainer, *flags, *own, on_tiny=True) for own in ((), second_flags)]
    statuses, printed = run_cluster(commands, ({}, second_env or {}))
    assert not any("Traceback" in text for text in printed), printed
    return statuses, printed


@pytest.mark.parametrize(
    ("trainer", "flags"),
    [
        ("fit", "--num_packs=2"),
        pytest.param("ctl", "", marks=slow),
        pytest.param("fit", "--steps_per_loop=2 --loss_scale=dynamic", marks=slow),
        pytest.param("ctl", "--steps_per_loop=2 --nofastnorm", marks=slow),
    ],
)
def test_two_synchronized_workers_equal_one_replica(tmp_path, reference, trainer, flags):
    flags = (*reference.flags, "--sync_batchnorm", *flags.split())
    statuses, printed = two_workers(trainer, tmp_path, *flags)
    assert statuses == [0, 0], printed
    assert summary_of(tmp_path / "run").items() >= {"replicas": 2, "workers": 2}.items()
    assert_same_run(tmp_path / "run", reference.model_dir)
    assert "Wrote" not in printed[1]


@slow
@both_trainers
def test_a_worker_with_no_validation_image_does_no_harm(tmp_path, trainer):
    flags = noise_flags(tmp_path / "data", validation=1)
    statuses, printed = two_workers(trainer, tmp_path, *flags)
    assert statuses == [0, 0], printed
    together = summary_of(tmp_path / "run")
    alone = train_here(trainer, tmp_path / "run", *flags)
    assert (together["top1"], together["top5"]) == (alone["top1"], alone["top5"])


@slow
@pytest.mark.parametrize(
    ("trainer", "fault", "statuses", "step", "message"),
    [
        ("fit", "SIGTERM:step:3", [143, 143], 3, "saved step 3"),
        ("ctl", "SIGKILL:step:3", [1, -signal.SIGKILL], 2, "lost contact with another worker"),
    ],
)
def test_a_signal_to_one_worker_stops_both_and_they_resume(
    tmp_path, reference, trainer, fault, statuses, step, message
):
    flags = (*reference.flags, "--sync_batchnorm", "--checkpoint_steps=2")
    found, printed = two_workers(trainer, tmp_path, *flags, second_env={"TINY_FAULT": fault})
    assert found == statuses, printed
    assert message in printed[0]

    assert two_workers(trainer, tmp_path, *flags)[0] == [0, 0]
    assert summary_of(tmp_path / "run")["resumed_from_step"] == step
    assert_same_run(tmp_path / "run", reference.model_dir)


@slow
@pytest.mark.parametrize("difference", ["flags", "steps"])
def test_workers_that_disagree_both_say_so(tmp_path, reference, difference):
    own = "--seed=1" if difference == "flags" else f"--model_dir={reference.model_dir}"
    flags = (*reference.flags, "--nofastnorm")
    statuses, printed = two_workers("ctl", tmp_path, *flags, second_flags=[own])
    assert statuses == [1, 1], printed
    cause = "differ in their flags" if difference == "flags" else "different steps, [0, 5]"
    assert all(cause in text for text in printed), printed
