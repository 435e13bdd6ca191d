"""A client's record of a request, real tokenizers and an engine in this process, with a tokenizer that can be lost."""

import itertools
import random
from collections import defaultdict
from multiprocessing.connection import wait
from pathlib import Path

import msgspec

from octavo.protocol.client.tokenizers.open_request import open_request
from octavo.protocol.messages.requests import Delta, Failed, Finished, Generate, ModelInfo, Updates
from octavo.protocol.messages.steps import Joined
from octavo.protocol.transport import codec
from octavo.protocol.transport.sockets import Hello, Lost
from octavo.services.tokenizer.__main__ import _load
from octavo.services.tokenizer.inputs.thread_pool import EncodingPool
from octavo.worker.fake_runner import InstantRunner
from support.engine import CLIENT, Engine

_REQUESTS, _ANSWERS = codec.Decoder(Generate), codec.Decoder(Updates | ModelInfo)


class ScriptedRunner(InstantRunner):
    """Each choice says its own list of tokens."""

    scripts = ()

    def launch(self, step):
        finished = super().launch(step)
        rows = [self._slots[slot] for slot in codec.unpack(step.slots)]
        sampled = itertools.compress(rows, codec.unpack(finished.result.counts))
        places = ((self.scripts[one.start.choice], one.length - 1 - one.admission.prompt_tokens) for one in sampled)
        finished.result.tokens = codec.pack(script[place % len(script)] for script, place in places)
        return finished


class Seen:
    """All that the caller was given."""

    def __init__(self):
        self.open_ids, self.updates = set(), []

    def deliver(self, update, from_tokenizer=False):
        self.updates.append(update)

    @property
    def ending(self):
        return next((one for one in self.updates[-1:] if isinstance(one, Finished | Failed)), None)

    @property
    def deltas(self):
        """By choice. How the choices' deltas interleave is a matter of timing."""
        choices = defaultdict(list)
        for update in self.updates:
            if isinstance(update, Delta):
                choices[update.choice].append(update)
        return [choices[index] for index in sorted(choices)]


class Cutting(Engine):
    def connect(self, settings):
        self.encoders = EncodingPool()
        self.tokenizer, _ = _load(settings, self.encoders, Path("unused"))
        self._for_worker, self._salts = [], itertools.count()
        self._greet()
        return self

    def flush(self):
        to_worker, self._for_worker = self._for_worker, []
        return to_worker

    def run(self, prompt, options, stream, cuts=(), at_cut=lambda: None, seed=0):
        """Loses the tokenizer once the client has had each number of updates in `cuts`, with all that was on its way.

        `updates` counts them, and `submits` has what the scheduler was given.
        """
        pick, seen, cuts = random.Random(seed), Seen(), list(cuts)
        options = msgspec.structs.replace(options, cache_salt=str(next(self._salts)))
        request, self.updates, self.submits = open_request(Generate(0, prompt, options, stream), seen), 0, []
        self._send(request)
        request.compact()
        while not seen.ending:
            for _ in range(pick.randint(1, 3) if options.coalesce else 1):
                self.turn()
                self._read_scheduler()
            for update in self._exchange():
                if cuts and self.updates >= cuts[0]:
                    cuts.pop(0)
                    self._lose_tokenizer()
                    at_cut()
                    request.rewind()
                    self._send(request)
                    break
                self.updates += 1
                request.take(update)
        self._lose_tokenizer()
        assert self.scheduler.load().kv_pages_in_use == 0
        return seen

    def _send(self, request):
        self.tokenizer.handle_client(CLIENT, _REQUESTS.decode(codec.encode(request.message)))

    def _greet(self):
        self.tokenizer.handle_client(CLIENT, Hello("client", 0))
        self.scheduler.handle(CLIENT, Hello("tokenizer", 0))
        self._read_scheduler()

    def _lose_tokenizer(self):
        """Ending both of its sessions leaves a tokenizer as a new one would be, and is far quicker."""
        self.tokenizer.handle_client(CLIENT, Lost(""))
        self.tokenizer.handle_scheduler(Lost(""))
        self.tokenizer.flush()
        self.scheduler.handle(CLIENT, Lost(""))
        self._greet()
        while self.turn():
            self._read_scheduler()

    def _read_scheduler(self):
        for peer, message in self.scheduler.flush():
            if peer == CLIENT:
                self.tokenizer.handle_scheduler(message)
            elif message != Joined():
                self._for_worker.append((peer, message))

    def _exchange(self):
        while self.tokenizer._preparing:
            wait([self.encoders.wake_fd])
            self.encoders.collect()
        to_scheduler, to_client = self.tokenizer.flush()
        for message in to_scheduler:
            self.submits += [message] if hasattr(message, "outputs") else []
            self.scheduler.handle(CLIENT, message)
        self._read_scheduler()
        answers = (_ANSWERS.decode(codec.encode(message)) for _, message in to_client)
        return [update for answer in answers if isinstance(answer, Updates) for update in answer.updates]
