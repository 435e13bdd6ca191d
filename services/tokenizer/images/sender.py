"""Sends images' pixels to the scheduler ahead of their requests, once for all the open requests that have them."""

from collections import Counter, deque
from collections.abc import Callable

from octavo.protocol.messages.images import PromptImage, ShareImage
from octavo.protocol.transport.codec import Message

# Encoding a message copies it, so one turn of the loop sends no more once it has sent this much.
_TURN_BYTES = 16 << 20


class ImageSender:
    """Each session with a scheduler needs a new one."""

    def __init__(self) -> None:
        self._digests: dict[int, set[bytes]] = {}  # by request
        self._users: Counter[bytes] = Counter()
        self._unsent: dict[bytes, ShareImage] = {}
        self._dropped: deque[bytes] = deque()
        # The requests that wait for some of their images to be sent, each with what submits it.
        self._waiting: dict[int, Callable[[], None]] = {}

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._dropped)

    def add(self, request_id: int, images: list[PromptImage], submit: Callable[[], None]) -> None:
        """Takes the inputs out of the images. `flush` calls `submit` once the scheduler has them."""
        for image in images:
            if not self._users[image.digest]:
                self._unsent[image.digest] = ShareImage(image.digest, image.inputs)
            image.inputs = {}
        self._digests[request_id], self._waiting[request_id] = {image.digest for image in images}, submit
        self._users.update(self._digests[request_id])

    def release(self, request_id: int) -> None:
        self._waiting.pop(request_id, None)
        for digest in self._digests.pop(request_id, ()):
            self._users[digest] -= 1
            if not self._users[digest]:
                del self._users[digest]
                self._unsent.pop(digest, None)
                self._dropped.append(digest)

    def flush(self, send: Callable[[Message], None]) -> None:
        while self._dropped:
            send(ShareImage(self._dropped.popleft(), None))
        sent_bytes = 0
        while self._unsent and sent_bytes < _TURN_BYTES:
            send(message := self._unsent.pop(next(iter(self._unsent))))
            sent_bytes += sum(len(array.data) for array in (message.inputs or {}).values())
        for request_id in [one for one in self._waiting if self._unsent.keys().isdisjoint(self._digests[one])]:
            self._waiting.pop(request_id)()
