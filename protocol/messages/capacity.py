"""What a replica can hold, and the kinds of KV cache that its layers keep."""

import bisect
import math

import msgspec

from octavo.protocol import limits
from octavo.protocol.transport.codec import Message


class FullAttentionSpec(msgspec.Struct, frozen=True, tag=True):
    """A layer that keeps the keys and values of every token."""

    def most_pages(self, length: int, step_tokens: int, page_tokens: int) -> int:
        """The most that a sequence holds at once on its way to `length` tokens."""
        return -(-length // page_tokens)


class SlidingWindowSpec(msgspec.Struct, frozen=True, tag=True):
    """A layer whose queries see themselves and the `window - 1` tokens before them. Earlier pages are freed."""

    window: int

    def most_pages(self, length: int, step_tokens: int, page_tokens: int) -> int:
        """The window, a step's tokens, and a page at each end. The scheduler runs no further ahead than this allows."""
        return min(-(-length // page_tokens), -(-(self.window + step_tokens) // page_tokens) + 2)


class CrossAttentionSpec(msgspec.Struct, frozen=True, tag=True):
    """A layer that keeps the keys and values of the encoder's output. A request's sequences share them."""

    def most_pages(self, length: int, step_tokens: int, page_tokens: int) -> int:
        """Here `length` is that of the encoder's input."""
        return -(-length // page_tokens)


KVCacheSpec = FullAttentionSpec | SlidingWindowSpec | CrossAttentionSpec


class ImageCapacity(msgspec.Struct, frozen=True):
    """What a replica's vision tower takes."""

    # The placeholder that an image's embeddings replace.
    token_id: int
    # How many embeddings the workers keep. No image may have more placeholders than this.
    cache_tokens: int
    # An image's tokens attend to each other in both directions, so one step must compute its whole span.
    whole_spans: bool = False
    # The tower's work for each placeholder, and for each pair of them, in units of the decoder's for a prompt token.
    token_cost: float = 1.0
    pair_cost: float = 0.0

    def cost(self, placeholders: int) -> int:
        return math.ceil(placeholders * (self.token_cost + placeholders * self.pair_cost)) or 1


class OffloadCapacity(msgspec.Struct, frozen=True):
    """Where a replica keeps pages beyond the device."""

    host_pages: int
    has_folder: bool
    # A shorter prefix is computed sooner than the ranks can be asked for it.
    fewest_tokens: int = 1


class Capacity(Message):
    """What a replica can hold. Workers tell the scheduler, which tells the tokenizers."""

    vocab_size: int
    max_length: int
    # Completes "the limit is N tokens, ..." with where the limit comes from and how to change it.
    max_length_advice: str
    pages: int
    page_tokens: int
    slots: int
    step_tokens: int
    steps_in_flight: int
    # A sequence has a page table for each. Every group has as many layers, so any page of the pool can serve any group.
    # Cross-attention's group, if there is one, comes last.
    kv_cache_groups: tuple[KVCacheSpec, ...] = (FullAttentionSpec(),)
    # The most tokens that one decode step can add to a sequence.
    decode_tokens: int = 1
    # A sequence that grows past this length takes other RoPE frequencies, and so needs all its KV anew.
    rescale_past: int | None = None
    adapter_slots: int = 0
    adapter_cache_bytes: int = 0
    # The inputs and outputs of each linear layer that an adapter may change.
    layer_shapes: dict[str, tuple[int, int]] = {}
    device_type: str = "cpu"
    dtype: str = "float32"
    # Replicas must agree on these, or a stream would change its model as it moved.
    config_digest: str = ""
    weights_digest: str = ""
    # A page takes memory only once it is used, so the prefix cache should not grow to fill them all.
    spares_memory: bool = False
    # Draft tokens are proposed only while a step's decoding rows have no more tokens than this in all.
    draft_step_tokens: int = 2**31 - 1
    # The worker chooses every draft's length, within `Step.spare_tokens`.
    sets_draft_length: bool = False
    # How many pages one state of all the recurrent layers takes, if the model has any.
    state_pages: int = 0
    # The stages of its pipeline. Each works on another of the steps in flight.
    stages: int = 1
    # For a pooling model, the numbers in an input's result. An input has at most `max_length - 1` tokens.
    pooled_width: int = 0
    # In what the tokenizers are told, how many replicas there were when the last one joined.
    replicas: int = 1
    # None if it serves text only. `why_no_images` then gives the cause, if the checkpoint has a vision tower.
    images: ImageCapacity | None = None
    why_no_images: str = ""
    # For a speech model, the encoder's positions in a window of sound. `max_length` then bounds the decoder alone.
    audio_positions: int = 0
    offload: OffloadCapacity | None = None

    @property
    def is_encoder_only(self) -> bool:
        """Whether the model is an encoder that pools, and so keeps no KV at all."""
        return not self.kv_cache_groups

    @property
    def has_encoder(self) -> bool:
        """Whether prompts go to an encoder. `max_length` then bounds its input and the output, each on its own."""
        return bool(self.kv_cache_groups) and isinstance(self.kv_cache_groups[-1], CrossAttentionSpec)

    @property
    def cache_tokens(self) -> int:
        """The size of the pool, in tokens that have KV in every self-attention layer."""
        return self.pages * self.page_tokens // max(len(self.kv_cache_groups) - self.has_encoder, 1)

    def use_stages(self, stages: int) -> None:
        """In a pipeline, each stage has a step to run and one that waits behind it."""
        if stages > 1:
            self.stages, self.steps_in_flight = stages, 2 * stages

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def shared_pages(self, prompt_tokens: int) -> int:
        """Sequences share the prompt's full pages, but each computes the last token, whose logits it samples."""
        return (prompt_tokens - 1) // self.page_tokens

    def shared_tokens(self, prompt_tokens: int) -> int:
        """Up to here a request's first sequence computes the prompt for all."""
        return self.shared_pages(prompt_tokens) * self.page_tokens

    def most_pages(self, prompt_tokens: int, length: int, seqs: int, encoder_tokens: int) -> int:
        """The most that a request holds at once, in all KV cache groups, while its sequences grow to `length`."""
        # Each sequence has a recurrent state, and a second as a beam or to resume from. A fork takes two more.
        shared, total = self.shared_pages(prompt_tokens), self.state_pages * 2 * (seqs + (seqs > 1))
        own = self.pages_for(length) - shared
        for spec in self.kv_cache_groups:
            if isinstance(spec, CrossAttentionSpec):
                total += spec.most_pages(encoder_tokens, self.step_tokens, self.page_tokens)
            else:
                most = spec.most_pages(length, self.step_tokens, self.page_tokens)
                total += most if seqs == 1 else min(seqs * most, min(shared, most) + seqs * min(own, most))
        return total

    def longest(self, prompt_tokens: int, seqs: int, encoder_tokens: int = 0) -> int:
        """The length that each of a request's sequences can reach when it has the whole cache to itself."""

        def overflows(length: int) -> bool:
            return self.most_pages(prompt_tokens, length, seqs, encoder_tokens) > self.pages

        limit = min(self.max_length, limits.REQUEST_TOKENS // seqs)
        return bisect.bisect_left(range(1, limit + 1), True, key=overflows) if overflows(limit) else limit

    def can_hold(self, prompt_tokens: int, length: int, seqs: int, encoder_tokens: int) -> bool:
        """Whether a request can run to `length` when it has the replica to itself."""
        return (
            1 <= seqs <= self.slots
            and length <= self.max_length
            and encoder_tokens <= (self.audio_positions or self.max_length)
            and length * seqs <= limits.REQUEST_TOKENS
            and self.most_pages(prompt_tokens, length, seqs, encoder_tokens) <= self.pages
        )
