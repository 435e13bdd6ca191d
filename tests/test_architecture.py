import ast
import graphlib
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

import octavo
from octavo.protocol.client.keywords import Keywords
from octavo.protocol.config.settings import Settings

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "protocol": set(),
    "scheduler": {"protocol"},
    "worker": {"protocol"},
    "sdk": {"protocol"},
    "services": {"protocol", "sdk"},
}


def imports(folder):
    """Every file under the folder with each dotted name that it imports, in a function or for typing too."""
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                yield from ((path, f"{node.module}.{alias.name}") for alias in node.names)


def own_imports(folder):
    """Each of Octavo's own imports, as two paths such as `("sdk", "client")`: who imports, and what."""
    for path, name in imports(folder):
        top, *rest = name.split(".")
        if top == "octavo":
            source = path.relative_to(ROOT).with_suffix("").parts
            yield source, tuple(rest if rest and rest[0] in MAY_IMPORT else ["sdk", *rest])


def check_no_cycle(edges):
    """In every folder, the modules and packages must form layers, where a package counts as one."""
    graph = defaultdict(set)
    for source, target in edges:
        shorter = range(1, min(len(source), len(target)) + 1)
        if depth := next((depth for depth in shorter if source[:depth] != target[:depth]), 0):
            graph[source[:depth]].add(target[:depth])
    assert graph
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_each_part_imports_only_what_it_may(folder):
    assert {target[0] for _, target in own_imports(folder)} - {folder} == MAY_IMPORT[folder]
    assert folder == "worker" or not [path for path, name in imports(folder) if name.partition(".")[0] == "torch"]


def test_only_the_commands_use_the_sdk_and_by_its_public_names():
    uses = [(source, target[1:]) for source, target in own_imports("services") if target[0] == "sdk"]
    assert {source[1] for source, _ in uses} == {"cli", "bench", "doctor"}
    assert {name for _, name in uses} <= {(), *((name,) for name in octavo.__all__)}


def test_no_imports_form_a_cycle():
    check_no_cycle(edge for folder in MAY_IMPORT for edge in own_imports(folder))


def test_a_cycle_between_packages_is_found_though_no_module_is_in_one():
    with pytest.raises(graphlib.CycleError):
        check_no_cycle([(("x", "a", "one"), ("x", "b", "one")), (("x", "b", "two"), ("x", "a", "two"))])


def test_serving_and_batch_load_no_transport():
    paths = [path for folder in ("serving", "batch") for path in (ROOT / "services" / folder).rglob("[!_]*.py")]
    modules = [".".join(("octavo", *path.relative_to(ROOT).with_suffix("").parts)) for path in paths]
    program = f"import sys, {', '.join(modules)}; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-P", "-c", program], text=True).split())
    assert "octavo.services.serving.generation" in loaded
    assert not loaded & {"aiohttp", "grpc", "octavo.services.gateway"}
    assert not [name for _, name in imports("services/serving") if name.partition(".")[0] in ("aiohttp", "grpc")]


def test_nothing_is_pickled():
    sources = [path.read_text() for folder in MAY_IMPORT for path in (ROOT / folder).rglob("*.py")]
    for word in ("pyobj", "pickle.load", "pickle.dump", "_object_list", "gather_object", "multiprocessing"):
        assert not [source for source in sources if word in source], word


def test_help_loads_nothing_heavy():
    run = subprocess.run([sys.executable, "-X", "importtime", "-m", "octavo", "--help"], capture_output=True, text=True)
    loaded = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"torch", "transformers", "aiohttp", "numpy"}


def test_every_setting_and_keyword_is_documented():
    settings, sdk = ((ROOT / "docs" / page).read_text() for page in ("command-line.md", "generation.md"))
    flags = [
        f"--{name.replace('_', '-')}"
        for name in Settings.__struct_fields__
        if name not in ("model", "tgi", "mii", "models")
    ]
    assert [flag for flag in flags if not re.search(rf"`{flag}[` ]", settings)] == []
    assert [name for name in Keywords.__annotations__ if f"`{name}`" not in sdk] == []
