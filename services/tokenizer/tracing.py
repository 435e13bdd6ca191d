"""Turns on a tokenizer's spans, and sends the last of them when the process is told to end."""

import signal

from octavo.protocol.actor import Actor
from octavo.protocol.background import Background
from octavo.protocol.errors import STOPPING
from octavo.protocol.transport.sockets import Lost
from octavo.services.tokenizer.tokenizer import Tokenizer
from octavo.services.tracing import importing_extra


def trace_requests(actor: Actor, tokenizer: Tokenizer, loop: Background) -> None:
    with importing_extra():
        from octavo.services.tracing.exporter import Exporter
        from octavo.services.tracing.request_spans import RequestSpans

        exporter = Exporter(actor)
    tokenizer.spans = RequestSpans(exporter.tracer, actor.settings.public_model_name)

    def end_process() -> None:
        if actor.draining:  # requests that outlasted the drain end here, and otherwise they move to another tokenizer
            tokenizer.handle_scheduler(Lost(STOPPING))
        exporter.close()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)

    signal.signal(signal.SIGTERM, lambda *_: loop.call_soon(end_process))
