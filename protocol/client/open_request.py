"""What a client keeps of a request until it ends."""

from dataclasses import dataclass
from typing import Protocol

from octavo.protocol.messages.adapters import ListAdapters, LoadAdapter, UnloadAdapter
from octavo.protocol.messages.control import AskStatus
from octavo.protocol.messages.pooling import Pool
from octavo.protocol.messages.requests import Detokenize, Generate, Options, Tokenize, Update

Request = Generate | Pool | Tokenize | Detokenize | AskStatus | LoadAdapter | UnloadAdapter | ListAdapters


class Receiver(Protocol):
    """Where the updates of some requests go."""

    open_ids: set[int]

    def deliver(self, update: Update, from_tokenizer: bool = False) -> None: ...


@dataclass(slots=True)
class SharedOptions:
    """Options that each tokenizer is sent once. They stay there while the call or one of its requests uses them."""

    id: int
    options: Options
    users: int = 1


class OpenRequest:
    def __init__(self, message: Request, receiver: Receiver, shared: SharedOptions | None) -> None:
        self.id, self.message, self.receiver, self.shared = message.id, message, receiver, shared
