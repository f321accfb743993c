"""The rules of docs/architecture.md that a program can check."""

import ast
from pathlib import Path

import pytest
from support import BACKEND, run_python

import keras_fastnorm
from keras_fastnorm.native import library

pytestmark = pytest.mark.skipif(BACKEND != "tensorflow", reason="once is enough")
PACKAGE = Path(keras_fastnorm.__file__).parent


def importers(module):
    """The files that import a module, or anything in it."""
    found = set()
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                if any(f"{prefix}{x.name}.".startswith(f"{module}.") for x in node.names):
                    found.add(path.relative_to(PACKAGE))
    return found


@pytest.mark.parametrize("name", ["tensorflow", "jax", "torch"])
def test_a_framework_stays_in_its_backends_folder(name):
    paths = importers(name) | importers(f"keras_fastnorm.backends.{name}")
    assert {path.parts[:2] for path in paths} == {("backends", name)}


def test_private_modules_of_keras_stay_in_compat():
    assert {path.parent for path in importers("keras.src")} == {Path("compat")}


def test_the_kernels_load_with_no_framework():
    script = """
        import ctypes, sys
        isa = ctypes.CDLL(sys.argv[1]).fastnorm_isa
        isa.restype = ctypes.c_char_p
        print(isa().decode(), "tensorflow" in open("/proc/self/maps").read())
    """
    isa, has_tensorflow = run_python(script, library.require().path, package=False).split()
    assert isa in library.require().supported_isas
    assert has_tensorflow == "False"
