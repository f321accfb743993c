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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "flags", "checks", "timings"),
    [
        ("tensorflow", [], 6, 20),
        ("jax", [], 2, 11),
        ("torch", [], 2, 15),
        ("torch", ["--nocompile"], 2, 12),
    ],
)
def test_the_gpu_script_in_its_cpu_mode(backend, flags, checks, timings, tmp_path):
    path = tmp_path / "page.md"
    path.write_text((FOLDER.parent / "docs" / "performance.md").read_text())
    result = gpu_script("--cpu", "--backends", backend, "--page", path, *flags)
    assert result.returncode == 0, result.stderr[-3000:]
    section = path.read_text().partition("<!-- gpu -->\n")[2].partition("<!-- /gpu -->")[0]
    assert section.strip() == result.stdout.strip()
    assert (section.count(", ok\n"), section.count(" ms | ")) == (checks, timings)
    assert ("persistent mode: off" in section) == (backend == "tensorflow")
    assert ("| `gradient_sums` |" in section) == (backend == "torch")


def test_the_gpu_script_says_when_there_is_no_gpu():
    if hardware.has_gpu():
        pytest.skip("there is one")
    result = gpu_script("--backends", "jax")
    assert (result.returncode, result.stdout) == (1, "jax: no GPU\n")


def test_a_section_replaces_only_its_part_of_the_page(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    import page

    path = tmp_path / "page.md"
    original = page.PAGE.read_text() + (FOLDER.parent / "README.md").read_text()
    path.write_text(original)
    sections = runpy.run_path(str(FOLDER / "run.py"))["SECTIONS"]
    for name in sections:
        page.replace(name, page.table(["new"], [[name]]), path)
        assert page.read(name, path) == [{"new": name}]
    assert path.read_text().count("| new |") == len(sections)
    assert path.read_text().count("\n#") == original.count("\n#")
    with pytest.raises(ValueError, match="nothing"):
        page.replace("nothing", "", path)
