"""Host memory and a folder for `FakeRunner`. All that a real worker does on a thread is left until it is asked for."""

from octavo.protocol.messages.offload import (
    CancelWrites,
    EvictPages,
    LoadPages,
    LookUpPages,
    MissingPages,
    ResetWrites,
    WritePages,
)
from octavo.protocol.transport import codec


class FakeStore:
    """`cells` is the runner's KV, and `files` is the folder, which other stores may share."""

    def __init__(self, capacity, cells, files):
        self._capacity, self._cells, self._files = capacity, cells, files
        self._host, self.writes, self.reads = {}, {}, []
        self.has_failed = False
        self.loaded_from_host = self.loaded_from_folder = 0

    def handle(self, message):
        match message:
            case EvictPages():
                for page, own in zip(*map(codec.unpack, (message.pages, message.host_pages)), strict=True):
                    assert 0 < own <= self._capacity.offload.host_pages
                    self._host[own] = self._get(page)
            case WritePages() if not self.has_failed:
                self.writes |= {one.key: one.pages for one in message.entries}
            case CancelWrites():
                for key in message.keys:
                    self.writes.pop(key, None)
                    if message.delete:
                        self._files.pop(key, None)
            case ResetWrites():
                self.has_failed = False
            case LookUpPages() | LoadPages():
                self.reads.append(message)

    def fail(self):
        """Follows a failed step, which may have left anything in any page."""
        self.has_failed = True
        self.writes.clear()
        self._cells.update(dict.fromkeys(self._cells))

    def write(self, key):
        self._files[key] = [self._get(page) for page in self.writes.pop(key)]

    def answer(self, message):
        self.reads.remove(message)
        if isinstance(message, LookUpPages):
            return MissingPages(message.id, [at for at, key in enumerate(message.keys) if key not in self._files])
        for page, own in zip(*map(codec.unpack, (message.pages, message.host_pages)), strict=True):
            self._put(page, self._host[own])
            self.loaded_from_host += 1
        missing = [at for at, one in enumerate(message.from_folder) if one.key not in self._files]
        for one in message.from_folder:
            for page, content in zip(one.pages, self._files.get(one.key, ()), strict=one.key in self._files):
                self._put(page, content)
                self.loaded_from_folder += 1
        return MissingPages(message.id, missing)

    def _get(self, page):
        return [self._cells.get((page, at)) for at in range(self._capacity.page_tokens)]

    def _put(self, page, content):
        self._cells.update({(page, at): one for at, one in enumerate(content)})
