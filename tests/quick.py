"""`--quick`: a pytest plugin that picks the tests that need no network and little time.

A test is in the quick run unless it is marked `slow` or `gpu`, or names a checkpoint on the hub, `real_templates` or
`llama_cpp_source`. End-to-end tests are in it only if they are marked `quick`. Of a worker's test with many cases, it
takes the first and the last.
"""

import inspect
import re
from collections import defaultdict
from pathlib import Path

from support.llama_cpp import llama_cpp_source
from support.templates import real_templates

_TESTS = Path(__file__).parent
_HUB_OWNERS = ("HuggingFaceTB/", "openai-community/", "google/", "google-t5/", "facebook/")
_HUB_OWNERS += ("sentence-transformers/", "cross-encoder/", "openai/whisper")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="Run the tests that need no network and little time.")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("quick"):
        return
    cases = defaultdict(list)
    for item in filter(_is_quick, items):
        cases[item.function if item.path.is_relative_to(_TESTS / "worker") else item].append(item)
    kept = {item for own in cases.values() for item in (own[0], own[-1])}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def _is_quick(item):
    markers = {marker.name for marker in item.iter_markers()}
    if item.path.is_relative_to(_TESTS / "e2e"):
        return "quick" in markers
    return not markers & {"slow", "gpu"} and not _needs_the_network(item)


def _needs_the_network(item):
    """Whether a hub id or a package is among the test's parameters, or the globals that it or a fixture uses."""
    fixtures = [found[-1].func for found in item._fixtureinfo.name2fixturedefs.values()]
    values = [*item.callspec.params.values()] if hasattr(item, "callspec") else []
    test = item.function.hypothesis.inner_test if hasattr(item.function, "hypothesis") else item.function
    for function in map(inspect.unwrap, (test, *fixtures)):
        values += [function.__globals__.get(name) for name in re.findall(r"\w+", inspect.getsource(function))]
    names_a_package = any(one is real_templates or one is llama_cpp_source for one in values)
    return names_a_package or any(isinstance(one, str) and one.startswith(_HUB_OWNERS) for one in values)
