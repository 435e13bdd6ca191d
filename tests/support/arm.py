"""Runs the Arm builds of the CPU's kernels under QEMU, while Python and torch stay native.

Each build is cross-compiled with the flags in `setup.py`, and is loaded by `arm_server.cpp`. The server maps a file
that holds a copy of each tensor, and `Tensor.data_ptr` gives the address of that copy.

With `TEST_ARM=1`, every test of the kernels takes the Arm builds in place of the native ones.
"""

import contextlib
import ctypes
import functools
import hashlib
import mmap
import os
import runpy
import shutil
import struct
import subprocess
import tempfile
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from filelock import FileLock

from octavo.worker.kernels.cpu import library, structs

IN_FULL = os.environ.get("TEST_ARM") == "1"

# The oldest kind of processor that each build is for.
_PROCESSORS = {"neon": "cortex-a53", "dotprod": "cortex-a76"}
_COMPILER, _QEMU = "aarch64-linux-gnu-g++", "qemu-aarch64"
_ROOT, _SERVER = Path(__file__).parents[2], Path(__file__).with_name("arm_server.cpp")
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "octavo-tests" / "arm"
# No size or stride is as large as a quarter of this address, so addresses can be told from the rest of a struct.
_BASE, _SIZE_BYTES, _STRUCT_BYTES = 1 << 45, 1 << 32, 1 << 12
_DATA_PTR = torch.Tensor.data_ptr
_STRUCTS = {
    library.kernel_name(one.__new__(one, *one._fields)): one
    for one in vars(structs).values()
    if hasattr(one, "_fields")
}


class Emulated(str):
    """The name of an Arm build. A test of the kernels that has one among its parameters runs under QEMU."""


EMULATED = [Emulated(name) for name in _PROCESSORS]
SLOW_EMULATED = [pytest.param(build, marks=pytest.mark.slow, id=f"{build} under QEMU") for build in EMULATED]


@functools.cache
def _extensions():
    with (
        mock.patch("platform.machine", lambda: "aarch64"),
        mock.patch("setuptools.setup") as setup,
        contextlib.chdir(_ROOT),
    ):
        runpy.run_path("setup.py")
    return {one.name.rpartition("._")[2]: one for one in setup.call_args.kwargs["ext_modules"]}


@functools.cache
def _compiled(name):
    """The path of a build or of the server. It is compiled again only when its sources, flags or compiler change."""
    _CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(_CACHE / "setup.lock"):
        if name == "server":
            command, sources = [_COMPILER, str(_SERVER)], [_SERVER]
        else:
            own = _extensions()[name]
            # Python itself gives an extension the first three flags.
            command = [_COMPILER, "-shared", "-fPIC", "-fwrapv", *own.extra_compile_args, *own.sources]
            command += [] if IN_FULL else ["-O1"]  # it compiles in half the time
            sources = [_ROOT / path for path in own.sources + own.depends]
        version = subprocess.check_output([_COMPILER, "--version"])
        key = hashlib.sha256(repr([version, command, *map(Path.read_bytes, sources)]).encode()).hexdigest()[:16]
    with FileLock(_CACHE / f"{name}.lock"):
        if not (path := _CACHE / f"{name}-{key}").exists():
            subprocess.run([*command, "-o", partial := path.with_suffix(".partial")], cwd=_ROOT, check=True)
            partial.rename(path)
    return path


class _Memory:
    """The file that the servers map. It begins with room for a call's structs."""

    def __init__(self, file):
        file.truncate(_SIZE_BYTES)
        self.path, self.bytes = file.name, mmap.mmap(file.fileno(), _SIZE_BYTES)
        self._starts, self._end = weakref.WeakKeyDictionary(), 3 * _STRUCT_BYTES

    def address_of(self, tensor):
        if not (address := _DATA_PTR(tensor)):
            return 0
        if (storage := tensor.untyped_storage()) not in self._starts:
            self._starts[storage] = start = self._end + (storage.data_ptr() - self._end) % 64
            self._end = start + storage.nbytes() + 1
        return _BASE + self._starts[storage] + address - storage.data_ptr()

    @contextlib.contextmanager
    def holding(self, packed):
        """Copies in the tensors that these structs point at, and then copies back those that changed."""
        words = [word for (word,) in struct.iter_unpack("q", packed) if word >= _BASE // 4]
        places = [word * (4 if word < _BASE else 1) - _BASE for word in words]  # a span counts in floats
        held = [
            (slice(start, end), storage.data_ptr(), ctypes.string_at(storage.data_ptr(), storage.nbytes()))
            for storage, start in list(self._starts.items())
            for end in [start + storage.nbytes()]
            if any(start <= place < end for place in places)
        ]
        for room, _, before in held:
            self.bytes[room] = before
        yield
        for room, address, before in held:
            if (after := self.bytes[room]) != before:
                ctypes.memmove(address, after, len(after))


class _Exports:
    """Stands in for a `ctypes.CDLL`. `server` gives the process, which starts at the first call."""

    def __init__(self, server, memory):
        self._server, self._memory = server, memory

    def __getattr__(self, name):
        function = functools.partial(self._call, name)
        function._as_parameter_ = [None, *_STRUCTS].index(name) if name in _STRUCTS else 0  # its address in a plan
        return function

    def run(self, instructions, step):
        for number, address in list(struct.iter_unpack("2q", instructions))[:-1]:
            name, kind = list(_STRUCTS.items())[number - 1]
            self._call(name, step, ctypes.string_at(address, len(library._encoder(kind)(None))))

    def _call(self, name, *arguments):
        words = [0, 0, 0]
        for place, one in enumerate(arguments):
            words[place] = _BASE + place * _STRUCT_BYTES if isinstance(one, bytes) else one
            if isinstance(one, bytes):
                self._memory.bytes[place * _STRUCT_BYTES : place * _STRUCT_BYTES + len(one)] = one
        with self._memory.holding(b"".join(one for one in arguments if isinstance(one, bytes))):
            print(name, *words, file=self._server().stdin, flush=True)
            answer = self._server().stdout.readline()
            assert answer, f"{name} ended QEMU with status {self._server().wait()}"
        return int(answer)


@contextlib.contextmanager
def emulating(build):
    """Within it, Octavo finds the Arm builds in place of its own, on the oldest processor that can run this one."""
    if missing := [tool for tool in (_COMPILER, _QEMU) if not shutil.which(tool)]:
        pytest.skip(f"needs {' and '.join(missing)}")
    if torch.cuda.is_available():
        pytest.skip("with a GPU, the kernels' tests keep their tensors on it")
    with contextlib.ExitStack() as stack:
        memory = _Memory(stack.enter_context(tempfile.NamedTemporaryFile()))

        @functools.cache
        def server(name):
            qemu = [_QEMU, "-cpu", _PROCESSORS[build], "-L", "/usr/aarch64-linux-gnu"]
            command = [*qemu, _compiled("server"), _compiled(name), memory.path, str(_BASE)]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            stack.callback(stack.enter_context(process).kill)
            return process

        def exports(name):
            # `portable` is asked only for the processor's features, which every build can give.
            return _Exports(functools.partial(server, build if name == "portable" else name), memory)

        stack.enter_context(mock.patch.object(library, "_open", exports))
        stack.enter_context(mock.patch.object(torch.Tensor, "data_ptr", lambda tensor: memory.address_of(tensor)))
        # Or each call would copy all of a slab of weights, or of the arena.
        stack.enter_context(mock.patch("octavo.worker.kernels.cpu.panels._SLAB_BYTES", 0))
        stack.enter_context(mock.patch("octavo.worker.graphs.cpu._KEPT_FLOATS", 1 << 14))
        library.open_library.cache_clear()
        stack.callback(library.open_library.cache_clear)
        yield
