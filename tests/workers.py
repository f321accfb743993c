"""Runs the workers of a TensorFlow cluster as real processes, on loopback."""

import contextlib
import functools
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import textwrap


@functools.cache
def _can_isolate():
    probe = ["unshare", "-r", "-n", "ip", "link", "set", "lo", "up"]
    tools = all(map(shutil.which, ("unshare", "nsenter", "ip")))
    return tools and subprocess.run(probe, capture_output=True).returncode == 0


@contextlib.contextmanager
def _private_network():
    """Yields a prefix for commands, and two free ports. Workers listen on every interface."""
    if not _can_isolate():
        with socket.socket() as one, socket.socket() as other:
            one.bind(("127.0.0.1", 0))
            other.bind(("127.0.0.1", 0))
            ports = one.getsockname()[1], other.getsockname()[1]
        yield [], ports
        return
    # The namespace lasts until `cat` loses its input.
    script = ["unshare", "-r", "-n", "sh", "-c", "ip link set lo up && echo && exec cat"]
    with subprocess.Popen(script, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        yield ["nsenter", f"-t{holder.pid}", "-U", "-n", "--preserve-credentials"], (2301, 2302)


def run_cluster(commands, environments=({}, {})):
    """Runs two commands as workers. Returns their exit statuses, and what each printed."""
    with _private_network() as (prefix, ports), contextlib.ExitStack() as stack:
        cluster, workers = {"worker": [f"127.0.0.1:{port}" for port in ports]}, []
        logs = [stack.enter_context(tempfile.TemporaryFile("w+")) for _ in commands]
        for index, (command, own) in enumerate(zip(commands, environments, strict=True)):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            worker = subprocess.Popen(
                [*prefix, *command],
                # gRPC would send even loopback traffic to a proxy that the environment names.
                env=os.environ | own | {"TF_CONFIG": config, "no_grpc_proxy": "127.0.0.1"},
                stdout=logs[index],
                stderr=subprocess.STDOUT,
            )
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        statuses = [worker.wait(timeout=600) for worker in workers]
        for log in logs:
            log.seek(0)
        return statuses, [log.read() for log in logs]


def run_workers(script):
    """Runs Python code on two workers, and returns what each printed after `result:`."""
    statuses, printed = run_cluster([[sys.executable, "-c", textwrap.dedent(script)]] * 2)
    assert statuses == [0, 0], printed
    return [text.partition("result:")[2].splitlines()[0].strip() for text in printed]
