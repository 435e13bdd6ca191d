"""The wheel and the source distribution, built and installed outside the checkout."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from octavo.worker.kernels.cpu.library import runnable_builds
from support.models import reference_tokenizer, reference_tokens

ROOT = Path(__file__).parents[2]
FOLDERS = {"sdk": "octavo"} | {name: f"octavo/{name}" for name in ("protocol", "scheduler", "services", "worker")}
KERNELS = "worker/kernels/cpu"
PIP, OFFLINE = ("-m", "pip", "--no-cache-dir"), ("--no-deps", "--no-build-isolation", "--no-index")
NO_COMPILER = {"CXX": "none"}
# Compiling takes minutes, and `scripts/setup` has done it already, through the same setup.py. So this compiler only
# checks that every header is there, and links by copying that library. It really compiles one that is missing.
CACHING_COMPILER = """#!/bin/sh
for word; do [ "$last" = -o ] && output=$word; last=$word; done
name=$(basename "$output"); name=${name%%.*}; library="$(dirname "$0")/${name#_}.so"
[ -f "$library" ] || exec c++ "$@"
case $output in *.o) exec c++ -M "$@" ;; *) exec cp "$library" "$output" ;; esac
"""


def run(*arguments, cwd, env=None, check=True):
    result = subprocess.run(arguments, capture_output=True, text=True, cwd=cwd, env=os.environ | (env or {}))
    assert not (check and result.returncode), result.stdout + result.stderr
    return result


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    left_out = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__", "*.so", "structs.h", "tests")
    folder = shutil.copytree(ROOT, tmp_path_factory.mktemp("clone") / "octavo", ignore=left_out)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for arguments in (["init"], ["add", "--all"], [*identity, "commit", "-m", "Test"]):
        run("git", *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def sdist(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    program = "import sys, setuptools.build_meta as backend; backend.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", program, folder, cwd=clone, env=NO_COMPILER)
    return folder / "octavo-0.1.0.tar.gz"


def install_and_generate(requirement, tiny, folder, env):
    """Returns the log. The new environment borrows this one's dependencies, but not its editable Octavo."""
    venv.create(folder / "env", symlinks=True)
    [packages] = folder.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python, options = folder / "env" / "bin" / "python", {"cwd": folder, "env": env | {"OCTAVO_DEVICE": "cpu"}}
    installed = run(python, *PIP, "install", "--ignore-installed", "--no-compile", *OFFLINE, requirement, **options)
    where = run(python, "-c", "import octavo.worker as one; print(one.__file__)", **options)
    assert where.stdout.startswith(str(packages))
    answer = run(python.with_name("octavo"), "generate", tiny, "hi", "--max-new-tokens", "5", **options)
    tokenizer = reference_tokenizer(tiny)
    assert answer.stdout == tokenizer.decode(reference_tokens(tiny, tokenizer.encode("hi"), 5)) + "\n"
    return installed.stdout + answer.stderr


def test_a_wheel_of_the_source_distribution_holds_everything_and_needs_no_compiler(clone, sdist, tiny, tmp_path):
    (compiler := tmp_path / "compiler").write_text(CACHING_COMPILER)
    compiler.chmod(0o755)
    for source in (ROOT / KERNELS / "source").glob("*.cpp"):
        if compiled := importlib.util.find_spec(f"octavo.worker.kernels.cpu._{source.stem}"):
            shutil.copy(compiled.origin, tmp_path / f"{source.stem}.so")
    run(sys.executable, *PIP, "wheel", *OFFLINE, sdist, cwd=tmp_path, env={"CXX": str(compiler)})
    [wheel] = tmp_path.glob("*.whl")
    assert wheel.name == f"octavo-0.1.0-py3-none-{re.sub(r'[-.]', '_', sysconfig.get_platform())}.whl"

    held = {name for name in zipfile.ZipFile(wheel).namelist() if not name.startswith("octavo-0.1.0.dist-info/")}
    sources = run("git", "ls-files", *FOLDERS, f":!{KERNELS}/source", cwd=clone).stdout.splitlines()
    libraries = {name for name in held if re.fullmatch(rf"octavo/{KERNELS}/_\w+\.so", name)}
    assert held - libraries == {f"{FOLDERS[top]}/{rest}" for top, rest in (name.split("/", 1) for name in sources)}
    assert libraries >= {f"octavo/{KERNELS}/_{build}.so" for build in runnable_builds()}
    # The tag promises that any Python can load them.
    assert not [name for name in libraries if re.search(rb"\0_?Py[A-Z_]\w+\0", zipfile.ZipFile(wheel).read(name))]

    log = install_and_generate(wheel, tiny, tmp_path, {"PATH": str(tmp_path / "env" / "bin")})
    assert f"with {runnable_builds()[0]} kernels" in log


def test_kernels_that_fail_to_compile_give_no_wheel(sdist, tmp_path):
    result = run(sys.executable, *PIP, "wheel", *OFFLINE, sdist, cwd=tmp_path, env={"CXX": "false"}, check=False)
    assert result.returncode
    assert "CXX=none" in result.stderr
    assert not list(tmp_path.glob("*.whl"))


def test_a_repository_installs_without_a_compiler_and_says_so(clone, tiny, tmp_path):
    log = install_and_generate(f"git+{clone.as_uri()}", tiny, tmp_path, NO_COMPILER)
    assert "octavo-0.1.0-0nokernels-py3-none-any.whl" in log
    assert "installed without a C++ compiler" in log
