"""Does what the scheduler asks of a rank's host memory and folder, and answers once the copies are done."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from octavo.protocol.background import Background
from octavo.protocol.messages.offload import (
    CancelWrites,
    EvictPages,
    LoadPages,
    LookUpPages,
    MissingPages,
    OffloadMessage,
    ResetWrites,
    WritePages,
)
from octavo.protocol.transport import codec
from octavo.worker.device import DeviceEvent
from octavo.worker.offload.copies import DevicePages, HostPages
from octavo.worker.offload.folder import STALL_S, CopyThread, Folder, Permit

Answer = Callable[[MissingPages], None]


@dataclass(eq=False)
class _Question:
    """A look-up or a load. It is answered once neither host memory nor the folder is at work on it."""

    answer: Callable[[list[int]], None]
    missing: list[int]
    awaits_host: bool = False
    awaits: CopyThread | None = None
    permit: Permit = field(default_factory=Permit)


class PageStore(Background):
    def __init__(self, pool: DevicePages, host: HostPages | None, folder: Folder | None) -> None:
        super().__init__()
        self._device, self._host, self.folder = pool.device, host, folder
        self._host_loader = CopyThread(pool.device, "load")
        self._questions: set[_Question] = set()
        self._takes_writes = True
        # A pipeline's stage sets it, since some of a step's writes to its pages wait for the last stage.
        self.finish_steps: Callable[[], None] = lambda: None

    @property
    def busy(self) -> bool:
        """Whether it owes the scheduler an answer."""
        return bool(self._questions)

    def handle(self, message: OffloadMessage, answer: Answer) -> None:
        """Call it in order with the steps, whose work so far is what each copy waits for."""
        self.finish_steps()
        match message:
            case EvictPages() if self._host:
                self._host.evict(codec.unpack(message.pages), codec.unpack(message.host_pages))
            case WritePages() if self.folder and self._takes_writes:
                self.folder.write(message.entries)
            case CancelWrites() if self.folder:
                self.folder.cancel(message.keys)
                if message.delete:
                    self.folder.delete(message.keys)
            case ResetWrites():
                self._takes_writes = True
            case LookUpPages() if self.folder:
                question = self._open(message.id, len(message.keys), answer)
                self._ask_folder(question, self.folder.finder, partial(self.folder.find, message.keys))
                self._settle(question)
            case LoadPages():
                self._load(message, self._open(message.id, len(message.from_folder), answer))

    def _open(self, number: int, keys: int, answer: Answer) -> _Question:
        self._questions.add(question := _Question(lambda places: answer(MissingPages(number, places)), [*range(keys)]))
        return question

    def _load(self, message: LoadPages, question: _Question) -> None:
        def note_host(result: Callable[[], None]) -> None:
            result()  # only a fault of the device can fail it, and then the worker must end
            question.awaits_host = False
            self._settle(question)

        steps = DeviceEvent(self._device)  # those in flight may still use these pages for their last owners
        if message.pages and self._host:
            question.awaits_host, pages = True, (codec.unpack(message.pages), codec.unpack(message.host_pages))
            self.start(self._host_loader, partial(self._host.load, *pages, steps, self._host.evicted), note_host)
        if message.from_folder and self.folder:
            read = partial(self.folder.read, message.from_folder, steps, question.permit)
            self._ask_folder(question, self.folder.reader, read)
        self._settle(question)

    def _ask_folder(self, question: _Question, thread: CopyThread, work: Callable[[], list[int]]) -> None:
        def note(result: Callable[[], list[int]]) -> None:
            if question.awaits:
                question.awaits, question.missing = None, result()
                self._settle(question)

        if not thread.is_stalled:
            question.awaits = thread
            self.start(thread, work, note)

    def _settle(self, question: _Question) -> None:
        if question in self._questions and not (question.awaits or question.awaits_host):
            self._questions.remove(question)
            question.answer(question.missing)

    def collect(self) -> None:
        """Also gives up on a disk that does not answer, so call it every few seconds even if `wake_fd` is quiet."""
        super().collect()
        for question in [one for one in self._questions if one.awaits and one.awaits.is_stalled]:
            assert self.folder
            files = self.folder.files
            files.warn_once("stalled", f"{files.path} has not answered for {STALL_S:g} s, and is skipped until it does")
            question.permit.withdraw()
            question.awaits = None
            self._settle(question)

    def note_failed_step(self) -> None:
        """Writes nothing more until the scheduler has learnt of it, since the device's pages may be half written."""
        self._takes_writes = False
        if self.folder:
            self.folder.cancel()

    def forget(self) -> None:
        """Ends all use of the device's pages, which a new session's scheduler takes to be free."""
        for question in self._questions:
            question.permit.withdraw()
        self._questions.clear()
        self._host_loader.submit(int).result()
        self._takes_writes = True
        if self.folder:
            self.folder.cancel()
