"""Octavo, a language-model server. docs/sdk.md describes the names here, which are its whole Python API."""

import importlib
import itertools
from typing import TYPE_CHECKING

from octavo.protocol.errors import DeadlineError as DeadlineError
from octavo.protocol.errors import DeploymentNotFoundError as DeploymentNotFoundError
from octavo.protocol.errors import GenerationError as GenerationError
from octavo.protocol.errors import OctavoError as OctavoError
from octavo.protocol.errors import OverloadedError as OverloadedError
from octavo.protocol.errors import RequestError as RequestError
from octavo.protocol.errors import StartupError as StartupError
from octavo.protocol.errors import UnavailableError as UnavailableError
from octavo.protocol.errors import UnknownModelError as UnknownModelError

if TYPE_CHECKING:
    from octavo.async_client import AsyncClient as AsyncClient
    from octavo.client import Client as Client
    from octavo.deployment import connect as connect
    from octavo.deployment import connect_async as connect_async
    from octavo.deployment import serve as serve
    from octavo.deployment import serve_async as serve_async
    from octavo.protocol.client.speech import Transcript as Transcript
    from octavo.protocol.messages.speech import Segment as Segment
    from octavo.results import Classification as Classification
    from octavo.results import Logprob as Logprob
    from octavo.results import Piece as Piece
    from octavo.results import Ranking as Ranking
    from octavo.results import Result as Result
    from octavo.results import Score as Score
    from octavo.results import ToolCall as ToolCall

# Every actor imports this package on the way to its own code, so these modules are loaded only when they are used.
_LAZY = {
    "async_client": ["AsyncClient"],
    "client": ["Client"],
    "deployment": ["connect", "connect_async", "serve", "serve_async"],
    "protocol.client.speech": ["Segment", "Transcript"],
    "results": ["Classification", "Logprob", "Piece", "Ranking", "Result", "Score", "ToolCall"],
}

if not TYPE_CHECKING:
    __all__ = sorted([*(name for name in dir() if name.endswith("Error")), *itertools.chain(*_LAZY.values())])

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("octavo")
        if name == "mii":
            return importlib.import_module("octavo.mii")
        for module, names in _LAZY.items():
            if name in names:
                return getattr(importlib.import_module(f"octavo.{module}"), name)
        raise AttributeError(f"module 'octavo' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
