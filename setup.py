"""Maps the top-level folders into the one `octavo` namespace, and builds the CPU's kernels."""

import ast
import enum
import os
import platform
import runpy
import shlex
import shutil
import sysconfig
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, CompileError

FOLDERS = {
    "octavo": "sdk",
    "octavo.protocol": "protocol",
    "octavo.scheduler": "scheduler",
    "octavo.worker": "worker",
    "octavo.services": "services",
}
EXTRAS = {
    # Converts checkpoints that ship `tokenizer.model` and no `tokenizer.json`.
    "sentencepiece": ["sentencepiece>=0.2", "protobuf>=5"],
    # Decodes sound files, for a speech model.
    "audio": ["av>=14"],
    "grpc": ["grpcio>=1.70", "protobuf>=5"],
    # Decodes HEIC, in which iPhones store photos.
    "heif": ["pillow-heif>=1.1"],
    # Sends traces, over gRPC or HTTP.
    "otel": [f"opentelemetry-{name}>=1.36" for name in ("sdk", "exporter-otlp-proto-grpc", "exporter-otlp-proto-http")],
    "plot": ["matplotlib>=3.9"],
    "ray": ["ray>=2.40"],
    "test": [
        "anthropic>=2",
        "cohere>=7",
        "compressed-tensors>=0.14",
        "filelock>=3.12",
        "grpcio-tools>=1.70,<1.82",  # later releases need protobuf 7, which tritonclient does not take
        "hypothesis>=6.100",
        "jsonschema>=4.18",
        "langchain-anthropic>=1",
        "langchain-openai>=1",
        "openai>=3",
        "openai-agents>=0.30",
        "peft>=0.18",
        "playwright>=1.56",
        "pydantic-ai-slim[anthropic,openai]>=2",
        "pytest>=8",
        "pytest-timeout>=2.3",
        "pytest-xdist>=3.6",
        "pyyaml>=6",
        "sentence-transformers>=6.3",
        "setuptools>=77",
        "tiktoken>=0.7",
        "triton>=3.6; sys_platform == 'linux'",
        "tritonclient[grpc,http]>=2.60",
    ],
    "lint": ["mypy>=1.15", "ruff>=0.11", "types-psutil"],
}
KERNEL_SOURCE = Path("worker/kernels/cpu/source")
KERNEL_FLAGS = {"portable": []}
if platform.machine() == "x86_64":
    KERNEL_FLAGS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    KERNEL_FLAGS["avx512"] = [*KERNEL_FLAGS["avx2"], "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
elif platform.machine() == "aarch64":
    # GCC's first scheduling pass would start so many loads early that sums no longer fit in the registers.
    KERNEL_FLAGS["neon"] = ["-fno-schedule-insns"]
    KERNEL_FLAGS["dotprod"] = [*KERNEL_FLAGS["neon"], "-march=armv8.2-a+dotprod"]
elif (platform.system(), platform.machine()) == ("Darwin", "arm64"):  # its compiler assumes dot products
    KERNEL_FLAGS |= {"neon": [], "dotprod": []}
# Without a compiler the install goes on, and workers use torch's kernels. A compiler that fails stops it.
HAS_COMPILER = bool(shutil.which(shlex.split(os.environ.get("CXX") or sysconfig.get_config_var("CXX") or "c++")[0]))

C_TYPES = {"int": "int64_t", "bool": "int64_t", "float": "double", "Tensor": "Array<char>"}
C_TYPES |= {"Float32s": "Array<float>", "Int32s": "Array<int32_t>", "Int64s": "Array<int64_t>"}


def classes_in(pattern: str) -> dict[str, ast.ClassDef]:
    """They are parsed and not imported, since torch is not installed yet."""
    modules = (ast.parse(path.read_text("utf-8")) for path in Path().glob(pattern))
    return {node.name: node for module in modules for node in module.body if isinstance(node, ast.ClassDef)}


def write_structs() -> None:
    """Writes out, as a C++ header, the constants and structs that the kernels share with Python."""
    lines = ["// Written by setup.py.", "#pragma once", '#include "array.h"']
    for name, value in runpy.run_path("worker/kernels/columns.py").items():
        if isinstance(value, int):
            lines.append(f"constexpr int {name} = {value};")
        elif isinstance(value, enum.EnumType):
            lines.append(f"enum {name} {{ {', '.join(f'{one.name} = {one.value}' for one in value)} }};")
    wanted = classes_in("worker/kernels/cpu/structs.py")
    unwritten = classes_in("worker/kernels/interface/*.py") | wanted

    def c_type(name: str) -> str:
        """Writes a struct where it is first needed. It leaves out `Ints`, which are arrays on the host."""
        if node := unwritten.pop(name, None):
            fields = [one for one in node.body if isinstance(one, ast.AnnAssign)]
            kinds = {one.target.id: ast.unparse(one.annotation).removesuffix(" | None") for one in fields}
            members = [f"    {c_type(kind)} {field};" for field, kind in kinds.items() if kind != "Ints"]
            lines.extend([f"struct {name} {{", *members, "};"])
        return C_TYPES.get(name, name)

    for name in wanted:
        c_type(name)
    (KERNEL_SOURCE / "structs.h").write_text("\n".join(lines) + "\n")


def cpu_kernels(name: str) -> Extension:
    """A plain shared library, which uses no Python API."""
    common = ["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden", "-pthread"]
    return Extension(
        f"octavo.worker.kernels.cpu._{name}",
        [str(KERNEL_SOURCE / f"{name}.cpp")],
        depends=sorted(map(str, KERNEL_SOURCE.glob("*.h"))),
        extra_compile_args=[*common, *KERNEL_FLAGS[name]],
        extra_link_args=["-pthread"],
    )


class BuildKernels(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        """It leaves out Python's version, since any Python can load the library."""
        return f"{os.path.join(*fullname.split('.'))}.so"

    def build_extension(self, ext: Extension) -> None:
        try:
            super().build_extension(ext)
        except CCompilerError as error:
            advice = "Name another compiler in CXX, or set CXX=none to do without them, which is several times slower"
            raise CompileError(f"cannot compile the CPU's kernels ({error}). {advice}") from None

    def copy_extensions_to_source(self) -> None:
        for library in KERNEL_SOURCE.parent.glob("*.so"):  # one whose name has Python's version would be found first
            library.unlink()
        super().copy_extensions_to_source()


class BuildWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]

    def run(self) -> None:
        # setuptools would ship whatever an earlier build left there.
        shutil.rmtree(self.get_finalized_command("build").build_lib, ignore_errors=True)
        super().run()


write_structs()
setup(
    name="octavo",
    version="0.1.0",
    description="A fast language-model server that is small enough to read",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11",
    package_dir=FOLDERS,
    packages=[*FOLDERS, *(f"{name}.{sub}" for name, folder in FOLDERS.items() for sub in find_packages(folder))],
    package_data={
        "octavo": ["py.typed"],
        "octavo.services.gateway.triton": ["inference.binpb", "inference.proto"],
        "octavo.services.gateway.ui": ["static/*"],
        "octavo.worker.kernels.triton": ["tiles.jsonl"],
    },
    ext_modules=list(map(cpu_kernels, KERNEL_FLAGS)) if HAS_COMPILER else [],
    cmdclass={"build_ext": BuildKernels, "bdist_wheel": BuildWheel},
    options={
        "build_ext": {"parallel": len(KERNEL_FLAGS)},
        # pip hides a build's warnings, so a wheel without kernels says so in its name.
        "bdist_wheel": {} if HAS_COMPILER else {"build_number": "0nokernels"},
    },
    install_requires=[
        "aiohttp>=3.10",
        "gguf>=0.19",
        "huggingface_hub>=1.33",
        "jinja2>=3.1.6",
        "llguidance>=1.9,<2",
        "markdown-it-py>=4",
        "msgspec>=0.19",
        "numpy>=2",
        "pillow>=11.3",
        "prometheus-client>=0.20",
        "psutil>=6",
        "pyzmq>=26",
        "regex>=2024",
        "rich>=13",
        "safetensors>=0.5",
        "tokenizers>=0.22,<1",
        "torch>=2.11",
        "tqdm>=4.66",
        "transformers>=5.17",
        "typer>=0.15",
        "uvloop>=0.21",
        "xxhash>=3.4",
    ],
    extras_require={
        **EXTRAS,
        "all": [requirement for extra in EXTRAS.values() for requirement in extra],
        "flash": ["flash-attn>=2.7"],
    },
    entry_points={"console_scripts": ["octavo = octavo.services.cli.app:main"]},
)
