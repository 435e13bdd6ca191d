"""`octavo chat`: a conversation in the terminal. Answers go to standard output, and all else to standard error."""

import contextlib
import os
import shlex
import signal
import sys
from collections.abc import Iterator

from octavo import Client
from octavo.protocol.client.images.urls import is_url
from octavo.protocol.client.keywords import Keywords
from octavo.protocol.errors import OctavoError, RequestError, ServingError, UnavailableError
from octavo.services.cli.console import escape_controls, print_stderr
from octavo.services.cli.targets import Target

_HELP = """\
/clear           Forget the conversation
/undo            Forget the last message and its answer
/system [TEXT]   Set the system message, or remove it
/image PATH      Send this image, from a file or a URL, with the next message
/adapter [NAME]  Answer with this adapter, or with the base model
/exit            Leave, as Ctrl-D does
Ctrl-C stops an answer. End a line with \\ to go on in the next, and begin with // to send a /."""

_SIGNAL_CHECK_S = 0.1

# A user's message is a text, or a list of parts if it has images.
Content = str | list[dict[str, str]]
Message = dict[str, Content]


class _Interrupts:
    """Defers Ctrl-C, so that KeyboardInterrupt is raised only inside `allowed`.

    After it is raised, more presses are ignored until the next `allowed`, so that they cannot interrupt the clean-up.
    """

    def __init__(self) -> None:
        self._armed = self._pending = self._raised = False
        signal.signal(signal.SIGINT, lambda *_: self._on_sigint())

    def _on_sigint(self) -> None:
        if self._armed:
            self._armed, self._pending, self._raised = False, False, True
            raise KeyboardInterrupt
        self._pending = not self._raised

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        self._raised = False
        self._armed = True
        try:
            if self._pending:
                self._on_sigint()
            yield
        finally:
            self._armed = False


@contextlib.contextmanager
def _checking_signals() -> Iterator[None]:
    """Makes `input` look for signals several times a second.

    With readline, it runs a signal's handler only if the signal interrupts its wait for a key. One that comes while
    a key is being echoed, or that the kernel gives to another thread, would not be handled until the line is entered.
    """
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.siginterrupt(signal.SIGALRM, False)  # reads and writes go on, and only the wait for a key ends
    signal.setitimer(signal.ITIMER_REAL, _SIGNAL_CHECK_S, _SIGNAL_CHECK_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


class Chat:
    def __init__(self, client: Client, keywords: Keywords, system: str | None) -> None:
        self._client, self._keywords, self._system = client, keywords, system
        self._turns: list[tuple[Content, str]] = []
        self._images: list[dict[str, str]] = []
        self._interactive = sys.stdin.isatty()
        self._interrupts = _Interrupts()

    def run(self) -> None:
        while True:
            try:
                with _checking_signals(), self._interrupts.allowed():
                    text = self._read()
                if text.strip() in ("/exit", "/quit"):
                    return
                if text.startswith("/") and not text.startswith("//"):
                    self._run_command(*text.strip().partition(" ")[::2])
                elif text.strip():
                    text, images, self._images = text.removeprefix("/"), self._images, []
                    self._answer([*images, {"type": "text", "text": text}] if images else text)
            except UnicodeDecodeError as error:
                raise OctavoError(f"standard input is not {error.encoding} text") from None
            except EOFError:
                return print_stderr("") if self._interactive else None
            except KeyboardInterrupt:
                if not self._interactive:
                    raise
                print_stderr("\n(Ctrl-D or /exit leaves)")
            except ServingError as error:
                if not self._interactive:  # a script's later messages would build on an answer that never came
                    raise
                print_stderr(f"error: {error}")
                if isinstance(error, UnavailableError):
                    print_stderr("(The conversation is kept. Up and Enter sends the message again)")

    def _read(self) -> str:
        prompts = (">>> ", "... ") if self._interactive and sys.stdout.isatty() else ("", "")
        lines = [input(prompts[0])]
        while lines[-1].endswith("\\"):
            lines[-1:] = [lines[-1][:-1], input(prompts[1])]
        return "\n".join(lines)

    def _run_command(self, command: str, argument: str) -> None:
        match command, argument.strip():
            case "/help", "":
                print_stderr(_HELP)
            case "/clear", "":
                self._turns, self._images = [], []
                print_stderr("(The conversation is forgotten)")
            case "/undo", "":
                print_stderr("(The last exchange is forgotten)" if self._turns else "(There is nothing to forget)")
                del self._turns[-1:]
            case "/system", text:
                self._system = text or None
                print_stderr("(The system message is set)" if text else "(There is no system message now)")
            case "/image", source:
                self._attach(source)
            case "/adapter", name:
                with self._interrupts.allowed():
                    names = self._client.adapters()
                if name and name not in names:
                    raise RequestError(f"no adapter is called {name!r}. Loaded now: {', '.join(names) or 'none'}")
                self._keywords["adapter"] = name or None
                print_stderr(f"(Answering with {name or self._client.model})")
            case _:
                raise RequestError(f"{command[:40]} is not a command, or takes no text. /help lists them")

    def _attach(self, source: str) -> None:
        if not self._client.takes_images:
            raise RequestError(f"{self._client.model} takes no images")
        if not (is_url(source) or os.path.isfile(source := os.path.expanduser(source))):
            with contextlib.suppress(ValueError):  # a terminal quotes the path of a file that is dropped on it
                [source] = shlex.split(source)
            if not os.path.isfile(source):
                raise RequestError(f"/image takes a file or a URL, and there is no file {source[:200]!r}")
        self._images.append({"type": "image", "image": source})
        print_stderr("(The image goes with the next message)")

    def _messages(self, turns: list[tuple[Content, str]], text: Content) -> list[Message]:
        messages: list[Message] = [{"role": "system", "content": self._system}] if self._system else []
        for asked, answered in turns:
            messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
        return [*messages, {"role": "user", "content": text}]

    def _answer(self, text: Content) -> None:
        """Streams an answer and adds the exchange to the history, even if it is stopped, but not if it fails."""
        turns, shown, remark = self._turns, list[str](), ""
        try:
            with self._interrupts.allowed():
                while True:
                    try:
                        remark = self._stream(self._messages(turns, text), shown)
                        break
                    except RequestError as error:
                        if not (error.prompt_tokens and turns):
                            raise
                        # Dropping half leaves room for answers, and keeps the new prefix cached for many turns.
                        turns = turns[(len(turns) + 1) // 2 :]
        except KeyboardInterrupt:
            if not self._interactive:
                raise
            remark = "(Stopped)"
        finally:
            if shown or remark:
                print(flush=True)
        if dropped := len(self._turns) - len(turns):
            print_stderr(
                f"(The context was full, so the oldest {dropped} of {len(self._turns)} exchanges are forgotten)"
            )
        if remark:
            print_stderr(remark)
        self._turns = [*turns, (text, "".join(shown))] if any(shown) else turns

    def _stream(self, messages: list[Message], shown: list[str]) -> str:
        """Prints an answer and appends it to `shown`. Returns a remark, if any. Reasoning is printed and not kept."""
        reasoned = False
        with contextlib.closing(self._client.stream(messages, **self._keywords)) as pieces:
            for piece in pieces:
                print(escape_controls(piece.reasoning), end="", file=sys.stderr, flush=True)
                if piece.text and reasoned and not any(shown):
                    print_stderr("\n")
                reasoned = reasoned or bool(piece.reasoning)
                shown.append(piece.text)
                print(escape_controls(piece.text), end="", flush=True)
        return "(Cut short by the limit on length)" if piece.finish_reason == "length" else ""


def run_chat(target: Target, keywords: Keywords, system: str | None) -> None:
    if "adapter" not in keywords:
        keywords["adapter"] = target.implied_adapter()
    if target.running is None and sys.stdin.isatty():
        print_stderr(f"Loading {target.settings.model}")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.stdin.reconfigure(errors="replace" if sys.stdin.isatty() else "strict")  # type: ignore[union-attr]
    with Client(target.open(keywords)) as client:
        if not client.has_chat_template:
            raise OctavoError(f"{client.model} has no chat template. Set --chat-template, or use `octavo generate`")
        if sys.stdin.isatty():
            with contextlib.suppress(ImportError):  # some builds of Python lack it, and then lines cannot be recalled
                import readline

                readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines are one message
            print_stderr(
                f"Chatting with {keywords['adapter'] or client.model}, in {client.name}. /help lists the commands"
            )
        Chat(client, keywords, system).run()
