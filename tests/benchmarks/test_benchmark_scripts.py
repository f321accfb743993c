"""The benchmarks' own logic. No test looks at a timing."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from keras_fastnorm import hardware

FOLDER = Path(__file__).parents[2] / "benchmarks"


def gpu_script(*flags):
    return subprocess.run(
        [sys.executable, FOLDER / "gpu.py", *flags], capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("backend", "checks", "cases"),
    [
        pytest.param("tensorflow", 6, 9, marks=pytest.mark.slow),
        pytest.param("jax", 2, 5, marks=pytest.mark.slow),
        ("torch", 2, 5),
    ],
)
def test_the_gpu_script_in_its_cpu_mode(backend, checks, cases):
    result = gpu_script("--cpu", "--backends", backend)
    assert result.returncode == 0, result.stderr[-3000:]
    assert (result.stdout.count(", ok\n"), result.stdout.count("ms, fused")) == (checks, cases)
    assert ("persistent mode: off" in result.stdout) == (backend == "tensorflow")


def test_the_gpu_script_says_when_there_is_no_gpu():
    if hardware.has_gpu():
        pytest.skip("there is one")
    result = gpu_script("--backends", "jax")
    assert (result.returncode, result.stdout) == (1, "jax: no GPU\n")


def test_a_section_replaces_only_its_part_of_the_page(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    import page

    path = tmp_path / "page.md"
    path.write_text(original := (page.DOCS / "performance.md").read_text())
    sections = runpy.run_path(str(FOLDER / "run.py"))["SECTIONS"]
    for name in sections:
        page.replace(name, page.table(["new"], [[name]]), path)
    assert path.read_text().count("| new |") == len(sections)
    assert path.read_text().count("\n#") == original.count("\n#")
    with pytest.raises(ValueError, match="nothing"):
        page.replace("nothing", "", path)
