"""Builds the extension through ninja. It takes raw pointers and links no libtorch, so it serves every torch version."""

import os
import re
import shlex
import subprocess
import sysconfig
from pathlib import Path

import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

FLAGS = ["-std=c++17", "-fPIC", "-fopenmp", "-fvisibility=hidden", "-Wall", "-Wextra"]
# These let loops with comparisons and multiply-adds be vectorised. They keep NaN, Inf and the order of sums.
FLAGS += ["-ffp-contract=fast", "-fno-trapping-math", "-fno-math-errno"]


def own_flags(source: str) -> list[str]:
    if source == "csrc/module.cpp":  # pip gives pybind11 a new path on every build, which must not outdate the rest
        return ["-O2", f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
    # The vector kernels need their loops unrolled to stay in registers. Elsewhere that only costs build time.
    return ["-O3" if Path(source).name.startswith("build_") else "-O2"]


def for_ninja(*words: str) -> str:
    return shlex.join(words).replace("$", "$$")


def ninja_path(path: str | Path) -> str:
    return re.sub("[$ :]", r"$\g<0>", str(Path(path).resolve()))


class NinjaBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        folder, target = Path("build/objects"), Path(self.get_ext_fullpath(extension.name))  # kept between builds
        compiler = shlex.split(os.environ.get("CXX", "c++"))
        command = for_ninja(*compiler, *FLAGS, *(f"-I{Path(path).resolve()}" for path in ("csrc", "csrc/cuda")))
        objects = {source: f"{source.replace('/', '_')}.o" for source in extension.sources}
        lines = [
            f"rule compile\n  command = {command} $own -MD -MF $out.d -c $in -o $out\n  depfile = $out.d\n  deps = gcc",
            f"rule link\n  command = {command} -shared $in -o $out",
            f"build {ninja_path(target)}: link {' '.join(objects.values())}",
        ]
        for source, compiled in objects.items():
            lines.append(f"build {compiled}: compile {ninja_path(source)}\n  own = {for_ninja(*own_flags(source))}")
        for path in (folder, target.parent):
            path.mkdir(parents=True, exist_ok=True)
        (folder / "build.ninja").write_text("\n".join(lines) + "\n")
        programs = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
        subprocess.run(["ninja", "-C", folder], check=True, env=os.environ | {"PATH": programs})


setup(
    packages=[*find_packages(include=["torch_convfind*"]), "torch_convfind.kernels"],
    package_dir={"torch_convfind": "torch_convfind", "torch_convfind.kernels": "csrc/cuda"},
    package_data={
        "torch_convfind": ["py.typed", "*.pyi", "records/shipped/*.json"],
        "torch_convfind.kernels": ["*/*.cuh"],
    },
    ext_modules=[Extension("torch_convfind._C", sorted(path.as_posix() for path in Path("csrc").rglob("*.cpp")))],
    cmdclass={"build_ext": NinjaBuild},
)
