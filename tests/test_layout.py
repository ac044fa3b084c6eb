"""The shape of the package."""

import ast
import subprocess
import sys
from pathlib import Path

import torch_convfind as cf

ROOT = Path(cf.__file__).parent
ORDER = [
    "core",
    "runtime",
    "algorithms",
    "records",
    "search",
    "dispatch",
    "graph",
    "ops",
    "nn",
    "capture",
    "comparing",
    "quantizing",
    "cli",
]


def imports(path):
    """The dotted name of everything that a module imports."""
    package = ["torch_convfind", *path.relative_to(ROOT).parts[:-1]]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            yield from ([*base, *filter(None, (node.module or "").split(".")), alias.name] for alias in node.names)


def test_packages_import_only_from_those_above():
    for path in ROOT.glob("*/**/*.py"):
        allowed = {*ORDER[: ORDER.index(path.relative_to(ROOT).parts[0]) + 1], "_C"}
        assert {name[1] for name in imports(path) if name[0] == "torch_convfind" and name[1:]} <= allowed, path


def test_cupy_and_the_extension_each_have_one_importer():
    def importers(prefix):
        return {path.name for path in ROOT.rglob("*.py") for name in imports(path) if name[: len(prefix)] == prefix}

    assert importers(["cupy_backends"]) == {"compiler.py"}
    assert importers(["torch_convfind", "_C"]) == {"executable.py"}


def test_no_module_has_the_name_of_a_public_function():
    assert {path.stem for path in ROOT.glob("*")} & set(cf.__all__) == {"nn"}


def test_importing_starts_nothing(fresh):
    script = """
import sys, threading, torch, torch_convfind
assert not torch.cuda.is_initialized() and threading.active_count() == 1
assert not {"cupy_backends", "torch._dynamo", "sympy"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert not fresh.exists()
