"""Dummy requests with real KV, which the start-up checks and `octavo tune` run through a loaded model."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from octavo.protocol.messages.capacity import Capacity
from octavo.protocol.messages.sampling import SamplingParams
from octavo.protocol.messages.steps import (
    NO_POSITION,
    SCRATCH_PAGE,
    Admission,
    EncoderInput,
    NewSequence,
    StateRole,
    StateUpdate,
    Step,
    StepResult,
)
from octavo.protocol.transport import codec
from octavo.worker.encoder.audio import dummy_input
from octavo.worker.kernels.columns import NO_VECTORS
from octavo.worker.model_runner import ModelRunner

# Long enough for the tiles and attention that large steps take.
_LONG_PROMPT_TOKENS = 300
_TOP_LOGPROBS, TOP_K = 20, 5


class Prompt(NamedTuple):
    token_ids: list[int]
    # For each page table.
    pages: list[list[int]]
    # An encoder reads the same tokens into these.
    encoder_pages: list[int]
    is_sampled: bool
    # Its recurrent state, and the one after decoding. Without pages, that goes to the scratch page.
    state_pages: bytes = b""
    next_state_pages: bytes = b""


class DummyRequests:
    """A random prompt for each slot, as far as the cache allows. Every rank makes the same ones."""

    def __init__(self, runner: ModelRunner, capacity: Capacity, scored: bool = True) -> None:
        self._logprobs = _TOP_LOGPROBS if scored else None
        self._runner, self._capacity, page_tokens = runner, capacity, runner.input_batch.tables.page_tokens
        groups, random, pages = len(capacity.kv_cache_groups), np.random.default_rng(0), itertools.count(1)
        count = min(runner.input_batch.size, capacity.pages // (groups + capacity.state_pages))
        spare_tokens = ((capacity.pages - count * capacity.state_pages) // groups - count + 1) * page_tokens
        lengths = [min(_LONG_PROMPT_TOKENS, spare_tokens - 1), *(2 + row % 8 for row in range(1, count))]
        self.prompts = []
        for row, length in enumerate(np.minimum(lengths, min(capacity.max_length - 1, capacity.step_tokens))):
            own = [list(itertools.islice(pages, length // page_tokens + 1)) for _ in range(groups)]
            token_ids = random.integers(capacity.vocab_size, size=length).tolist()
            self.prompts.append(Prompt(token_ids, own[: runner.kv_cache.page_tables], own[-1], is_sampled=row % 2 == 1))
        # The prompts lie in this many of the cache's first tokens.
        self.cache_tokens = (first_free := next(pages)) * page_tokens
        if size := capacity.state_pages:
            free_pages = range(first_free, capacity.pages + 1)
            states = [codec.pack(free_pages[end - size : end]) for end in range(size, len(free_pages) + 1, size)]
            for row, (state, following) in enumerate(itertools.zip_longest(states[:count], states[count : 2 * count])):
                self.prompts[row] = self.prompts[row]._replace(state_pages=state, next_state_pages=following or b"")

    def batches(self, most_tokens: int) -> Iterator[list[Prompt]]:
        """Every prompt of up to that many tokens, in batches of up to that many."""
        batch: list[Prompt] = []
        for prompt in (one for one in self.prompts if len(one.token_ids) <= most_tokens):
            if sum(len(one.token_ids) for one in (*batch, prompt)) > most_tokens:
                yield batch
                batch = []
            batch.append(prompt)
        if batch:
            yield batch

    def uncached_prompt(self, tokens: int) -> Prompt:
        """A prompt that is good only for timing, since all of its KV goes to the scratch page."""
        token_ids = np.random.default_rng(0).integers(self._capacity.vocab_size, size=tokens).tolist()
        return Prompt(token_ids, [], [SCRATCH_PAGE] * self._capacity.pages_for(tokens), is_sampled=False)

    def run(self, prompts: Sequence[Prompt], decode: bool, beams: bool = False, adapted: bool = False) -> StepResult:
        result = self._runner.launch(self.step(prompts, decode, beams, adapted)).reply()
        self._runner.forget_sequences()
        batch = self._runner.input_batch
        for table in (batch.tables.pages, batch.states.pages):
            table.zero_()  # warm-up expects a slot with no pages to use the scratch page
        return result

    def step(self, prompts: Sequence[Prompt], decode: bool, beams: bool = False, adapted: bool = False) -> Step:
        """A step that prefills the prompts, or else decodes their last tokens again. It can be repeated."""
        counts = [1 if decode else len(prompt.token_ids) for prompt in prompts]
        admissions, new_pages, states = [], [], []
        for slot, (prompt, count) in enumerate(zip(prompts, counts, strict=True)):
            tokens, seqs = codec.pack(prompt.token_ids), [NewSequence(slot, 0, 0, b"", len(prompt.token_ids) - count)]
            temperature = float(prompt.is_sampled and not beams)
            sampling = SamplingParams(temperature=temperature, top_k=TOP_K * bool(temperature), logprobs=self._logprobs)
            admissions.append(new := Admission(tokens, seqs, sampling, self._capacity.max_length, beams=beams))
            if adapted:
                new.adapter_slot = 0
            if self._capacity.has_encoder:
                encoder_pages = codec.pack(prompt.encoder_pages)
                source = b"" if decode else dummy_input(self._runner.executor.model, tokens)
                new.encoder_input = EncoderInput(len(prompt.token_ids), encoder_pages, source)
            if self._capacity.state_pages:
                states += _state_updates(slot, prompt, decode)
            for group, pages in enumerate(prompt.pages):
                new_pages += [number for index, page in enumerate(pages) for number in (group, slot, index, page)]
        rows = (codec.pack(range(len(prompts))), codec.pack(counts), len(prompts) * decode)
        return Step(0, b"", admissions, codec.pack(new_pages), *rows, state_updates=states)

    @contextlib.contextmanager
    def adapter_choices(self) -> Iterator[list[bool]]:
        """Puts a random adapter in the first LoRA slot, if there is one. Yields the values that `adapted` may take."""
        tables = self._runner.executor.adapters.tables
        if not len(tables.weights):
            yield [False]
            return
        tables.weights[0].normal_(0, 0.05, generator=torch.Generator(tables.weights.device).manual_seed(0))
        tables.places[0] = tables.places.new_tensor([min(tables.most_rank, 8), 0, 0, NO_VECTORS])
        yield [False, True]
        tables.places[0].zero_()


def _state_updates(slot: int, prompt: Prompt, decode: bool) -> list[StateUpdate]:
    """A prefill writes the prompt's state. Decoding reads it and writes another, so it can be repeated."""
    return [
        StateUpdate(slot, StateRole.LIVE, 0, prompt.next_state_pages if decode else prompt.state_pages),
        StateUpdate(slot, StateRole.INITIAL, len(prompt.token_ids) - 1 if decode else NO_POSITION, prompt.state_pages),
    ]
