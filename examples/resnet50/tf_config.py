"""This process's place in the cluster, read from TF_CONFIG without importing TensorFlow."""

import json
import os
import re
from typing import Any, NamedTuple

from resnet50.messages import RunError, warn

_JOBS = ("chief", "worker")
_EXAMPLE = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'


class Task(NamedTuple):
    """Worker `rank` of `workers`. Rank 0 is the chief, which alone writes files."""

    rank: int = 0
    workers: int = 1


def read(distribution_strategy: str) -> Task:
    text = os.environ.get("TF_CONFIG")
    if distribution_strategy != "multi_worker_mirrored":
        if text:
            warn("TF_CONFIG is ignored without --distribution_strategy=multi_worker_mirrored")
        return Task()
    if not text:
        raise RunError(f"multi_worker_mirrored needs TF_CONFIG, such as {_EXAMPLE}")
    try:
        return _parse(json.loads(text))
    except json.JSONDecodeError as fault:
        raise RunError(f"TF_CONFIG is not JSON: {fault}") from fault
    except (KeyError, TypeError, AttributeError, ValueError) as fault:
        raise RunError(f"TF_CONFIG needs a cluster and a task, as in {_EXAMPLE}") from fault


def _parse(config: Any) -> Task:
    cluster, job, index = config["cluster"], config["task"]["type"], int(config["task"]["index"])
    if others := cluster.keys() - set(_JOBS):
        raise RunError(f"TF_CONFIG has the job {min(others)!r}; only chief and worker are used")
    if len(cluster.get("chief", [])) > 1:
        raise RunError("TF_CONFIG must list at most one chief")
    if not 0 <= index < len(cluster.get(job, [])):
        raise RunError(f"TF_CONFIG's task, {job} {index}, is not in its cluster")
    addresses = [address for name in _JOBS for address in cluster.get(name, [])]
    for address in addresses:
        if not re.fullmatch(r".+:\d+", address):
            raise RunError(f"TF_CONFIG's addresses must be lists of host:port, not {address!r}")
        if addresses.count(address) > 1:
            raise RunError(f"TF_CONFIG lists {address} twice")
    return Task(addresses.index(cluster[job][index]), len(addresses))
