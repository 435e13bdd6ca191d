"""The real scheduler and a real runner in this process, joined without sockets."""

import itertools
import tempfile
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path

import numpy as np
import torch

from octavo.protocol.config.settings import Settings
from octavo.protocol.messages.adapters import DropAdapter
from octavo.protocol.messages.grammars import CompileGrammar
from octavo.protocol.messages.offload import OffloadMessage
from octavo.protocol.messages.sampling import SamplingParams
from octavo.protocol.messages.sequences import BeamRules, Ended, PackedTokens, PromptScores, Started, Submit, Tokens
from octavo.protocol.messages.steps import Join, Joined, Step
from octavo.protocol.messages.token_lists import TokenSequences
from octavo.protocol.storage.adapter_store import AdapterStore
from octavo.protocol.transport import codec
from octavo.scheduler.server import SchedulerServer
from octavo.worker.encoder.audio import dummy_input
from octavo.worker.sampling.grammars import GrammarMessage
from octavo.worker.startup.startup import start_runner
from octavo.worker.step_loop import StepLoop

CLIENT, WORKER = b"client", b"worker"
# Filling a larger cache would make all of it resident.
_MOST_SPOILED_BYTES = 16 << 20


def make_sampling(**fields):
    """Builds `SamplingParams`, and takes token sequences as plain lists."""
    packed = ("banned_sequences", "stop_sequences", "begin_suppress_tokens", "biased_sequences")
    return SamplingParams(
        **{name: TokenSequences.of(value) if name in packed else value for name, value in fields.items()}
    )


@dataclass
class Outcome:
    id: int
    seqs: list
    scores: list = field(default_factory=list)
    prompt_scores: list = field(default_factory=list)
    cached_tokens: int = 0
    endings: list = field(default_factory=list)
    beam_scores: list = field(default_factory=list)
    reasons: dict = field(default_factory=dict)

    @property
    def tokens(self):
        return self.seqs[0]


class Requests:
    """A scheduler, and a record of all that it has said about each request."""

    def __init__(self, max_waiting=10_000):
        self.scheduler = SchedulerServer(max_waiting)
        self.outcomes = {}
        self._ids = itertools.count()

    def submit(
        self,
        prompt,
        new_tokens,
        seqs=1,
        scope=b"",
        score_prompt=False,
        beams=None,
        start=(0,),
        adapter=None,
        priority=0,
        grammar="",
        first_scored=1,
        call_id=None,
        images=(),
        **sampling,
    ):
        """`beams` holds the fields of `BeamRules`. An encoder takes the prompt, and its decoder takes `start`."""
        rules = None if beams is None else BeamRules(**{"returned": seqs} | beams)
        outcome = Outcome(next(self._ids), [[] for _ in range(rules.returned if rules else seqs)])
        encodes = self.scheduler.capacity and self.scheduler.capacity.has_encoder
        prompt, encoder_ids = map(codec.pack, (start, prompt) if encodes else (prompt, []))
        self.outcomes[outcome.id] = outcome
        request = Submit(
            outcome.id, prompt, seqs, new_tokens, make_sampling(**sampling), scope, score_prompt, rules, encoder_ids
        )
        request.adapter, request.priority, request.call_id = adapter, priority, call_id
        request.grammar, request.first_scored, request.images = grammar, first_scored, list(images)
        self.scheduler.handle(CLIENT, self._adapt(request))
        return outcome

    def _adapt(self, request):
        return request

    def flush(self):
        """Returns (peer, message) for all that was sent to workers."""
        messages = self.scheduler.flush()
        while self.scheduler.has_backlog:
            messages += self.scheduler.flush()
        for event in (event for peer, message in messages if peer == CLIENT for event in message):
            outcome = self.outcomes[event.id]
            assert not outcome.endings, f"{event} came after the ending"
            event = event.unpack() if isinstance(event, PackedTokens) else event
            if isinstance(event, Tokens):
                outcome.seqs[event.seq_index] += event.token_ids
                outcome.scores += event.scores
                outcome.beam_scores += [] if event.score is None else [event.score]
                outcome.reasons[event.seq_index] = event.finish_reason
            elif isinstance(event, PromptScores):
                outcome.prompt_scores += event.logprobs
            elif isinstance(event, Started):
                outcome.cached_tokens = event.cached_tokens
            elif isinstance(event, Ended):
                outcome.endings.append(event.error)
        return [(peer, message) for peer, message in messages if peer != CLIENT and message != Joined()]


class Engine(Requests):
    def __init__(self, runner, capacity, weight_bytes=0, paths=None, **options):
        super().__init__(**options)
        self.paths = paths
        self.weight_bytes, self.fetches = weight_bytes, 0
        self.runner, self.capacity, self.steps = runner, capacity, []
        self._loop, self._unsent = StepLoop(runner, alone=True), deque()
        self._pages = runner.page_store if capacity.offload else None
        if self._pages:
            self._pages.forget()
        self.scheduler.handle(WORKER, Join(0, 0, 1, capacity))

    @classmethod
    def of(cls, model, **settings):
        """On a CPU, a quantised checkpoint is computed exactly unless `dtype="auto"` is given."""
        run_folder = tempfile.TemporaryDirectory()
        defaults = {"device": "cpu"} | ({} if settings.keys() & {"device", "quantize"} else {"dtype": "float32"})
        engine = cls(*start_runner(Settings(model=str(model), **defaults | settings), 0, Path(run_folder.name)))
        engine.run_folder = run_folder
        for cache in engine.runner.kv_cache.tensors:  # no kernel may read what it has not written
            if cache.nbytes < _MOST_SPOILED_BYTES:
                cache.view(torch.uint8).fill_(0xFF)  # NaN in every type
        return engine

    def _adapt(self, request):
        """A speech model hears a window that is made of the prompt."""
        if self.capacity.audio_positions:
            window = self.window(codec.unpack(request.encoder_input))
            request.encoder_input, request.encoder_width = window.tobytes(), window.shape[1]
        return request

    def window(self, prompt):
        token_ids = np.resize(np.array(prompt, np.int32), self.capacity.audio_positions)
        features = dummy_input(self.runner.executor.model, token_ids.tobytes())
        return np.frombuffer(features, np.float32).reshape(len(token_ids), -1)

    def store(self, adapter_folder):
        """Copies an adapter into the store, and returns its digest."""
        store = AdapterStore(Path(self.run_folder.name))
        store.keep(upload := store.stage_model(str(adapter_folder)))
        return upload.digest

    def turn(self):
        """Runs one step, with the scheduler as far ahead as it may be. Returns whether there was one."""
        self._unsent += [step for _, step in self.flush()]
        if store := self._pages:
            if not self._unsent and store.busy:
                wait([store.wake_fd], 0.05)
            answered = store.busy
            store.collect()
            if answered and not self._unsent:
                return True
        if not self._unsent:
            return False
        if isinstance(step := self._unsent.popleft(), OffloadMessage):
            store.handle(step, partial(self.scheduler.handle, WORKER))
            return True
        if not isinstance(step, Step):
            (self._pass_grammar if isinstance(step, GrammarMessage) else self._move_adapter)(step)
            return True
        self.steps.append(step)
        self._loop.launch(step)
        while self._loop.busy:
            for reply in self._loop.replies(may_wait=True):
                self.scheduler.handle(WORKER, reply)
        return True

    def _pass_grammar(self, message):
        grammars, answers = self.runner.masks.grammars, []
        grammars.handle(message, answers.append)
        if isinstance(message, CompileGrammar):
            while not answers:
                wait([grammars.wake_fd])
                grammars.collect()
            self.scheduler.handle(WORKER, answers[0])

    def _move_adapter(self, message):
        cache, answers = self.runner.executor.adapters.cache, []
        if isinstance(message, DropAdapter):
            cache.loras.pop(message.digest, None)
            return
        self.fetches += 1
        cache.fetch(message.digest, answers.append)
        while not answers:
            wait([cache.wake_fd])
            cache.collect()
        self.scheduler.handle(WORKER, answers[0])

    def finish(self):
        while self.turn():
            assert len(self.steps) < 100_000, "the scheduler is not converging"
        assert all(len(outcome.endings) == 1 for outcome in self.outcomes.values())
        assert self.scheduler.load().kv_pages_in_use == 0

    def generate(self, prompt, new_tokens, **options):
        outcome = self.submit(prompt, new_tokens, **options)
        self.finish()
        assert outcome.endings == [None]
        return outcome
