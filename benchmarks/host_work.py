"""What a GPU would wait for in a step on PyTorch, counted with the tests' stand-in for one."""

import json
import os
import subprocess
import sys

import page

_MOCK = page.DOCS.parent / "tests" / "torch_backend"


def table() -> str:
    rows = []
    for route in ("stock", "framework", "triton", "native"):
        script = f"import mock_gpu; mock_gpu.count_a_step({route != 'stock'})"
        forced = {"KERAS_FASTNORM_ROUTE": route} if route != "stock" else {}
        environment = os.environ | {"KERAS_BACKEND": "torch", "PYTHONPATH": str(_MOCK), **forced}
        printed = subprocess.check_output([sys.executable, "-c", script], env=environment)
        found = json.loads(printed.splitlines()[-1])
        counts = found["ops"] + found["launches"], found["allocations"], found["calls"]
        rows.append([route, *(f"{count:,}" for count in counts)])
    return page.table(["route", "ops and launches", "bare allocations", "Python calls"], rows)
