"""Runs rows of tokens through one model, and gives back hidden states and logits."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from octavo.protocol.messages.steps import Admission, EncoderInput
from octavo.worker.device import upload
from octavo.worker.distributed import TensorParallel
from octavo.worker.encoder.audio import embed_windows
from octavo.worker.encoder.chunked import ChunkedEncoder
from octavo.worker.encoder.inputs import EncoderInputs
from octavo.worker.graphs.base import Graphs
from octavo.worker.input_batch import InputBatch
from octavo.worker.kernels.interface import ApplyLora, Attend, Inputs, Ints, Kernels, PageTables, Rows, StatePlan
from octavo.worker.layers import Attention, Batch
from octavo.worker.layers.base import ImageEmbeddings
from octavo.worker.layers.recurrent import RecurrentLayer
from octavo.worker.lora.slots import LoraSlots
from octavo.worker.models.base import EncoderDecoder, Model, SpeechModel
from octavo.worker.recurrent_state import RecurrentLayers
from octavo.worker.vision.encoder import ImageEncoder, StepImages
from octavo.worker.vision.mrope import MRope

# What a pass may be given besides its batch.
_IMAGES, _RECEIVED = 1, 2


class ModelExecutor:
    """Builds the batch for a model's forward pass and runs it. A draft model has an executor of its own."""

    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        ranks: TensorParallel,
        input_batch: InputBatch,
        adapters: LoraSlots,
        dtype: torch.dtype,
        vocab_size: int,
        graphs: Graphs,
    ) -> None:
        self.model, self.kernels, self.ranks, self.adapters = model, kernels, ranks, adapters
        tables, recurrent = input_batch.tables, model.find(RecurrentLayer)
        self.recurrent = RecurrentLayers(recurrent, tables, input_batch.states) if recurrent else None
        self.vocab_size, self._tables, self.dtype = vocab_size, tables, dtype
        self._keys = PageTables(tables.lengths, tables.pages, tables.page_tokens, tables.indirection)
        self._forward, self._compute_logits = graphs.compile(self._run_model), graphs.compile(model.compute_logits)
        max_length, device = tables.tokens.shape[1], tables.tokens.device

        ropes = dict.fromkeys((layer.rope, layer.rope_dim) for layer in model.find(Attention) if layer.rope)
        self._rope_tables = {(rope, dim): rope.table(dim, max_length, device) for rope, dim in ropes}
        self.rescale_past = next((rope.rescale_past for rope, _ in ropes), None)
        # By slot. For LongRoPE it is the row of the RoPE table at which its frequencies begin.
        self._rope_offsets = torch.zeros_like(tables.lengths)
        if self.rescale_past:
            self._tables = replace(tables, position_offsets=self._rope_offsets)

        # Start-up sets it, for a model that takes images.
        self.images: ImageEncoder | None = None
        # Start-up sets it in a pipeline's later stages: a fixed buffer, which the stage before fills for each pass.
        self.received: Tensor | None = None
        self.encoder_inputs: EncoderInputs | None = None
        self.chunked_encoder: ChunkedEncoder | None = None
        if isinstance(model, EncoderDecoder):
            self.encoder_inputs = EncoderInputs(tables, model.window_shape[0] if isinstance(model, SpeechModel) else 0)
            self._encode = graphs.compile(model.encode)
            self.chunked_encoder = self._make_chunked_encoder(model, max_length, graphs)

    def use_mrope(self, section: tuple[int, int, int], step_tokens: int) -> MRope:
        """Call it before any pass has run, since compiled passes hold the tables that it replaces."""
        [(key, table)] = self._rope_tables.items()
        self._rope_tables[key] = torch.cat([table, table.new_zeros(step_tokens, table.shape[1])])
        self._tables = replace(self._tables, position_offsets=self._rope_offsets)
        return MRope(section, self._rope_tables[key], len(table), self._rope_offsets)

    def admit(self, admissions: list[Admission]) -> None:
        """Takes new sequences, and runs the encoder, if there is one, on inputs that are neither cached nor chunked."""
        # The tokenizer has checked them, but kernels index by them without a check of their own.
        texts = [] if isinstance(self.model, SpeechModel) else [new.encoder_input for new in admissions]
        token_ids = b"".join([*(new.prompt for new in admissions), *(one.tokens for one in texts if one)])
        if (highest := np.frombuffer(token_ids, np.uint32).max()) >= self.vocab_size:
            raise IndexError(f"the token id {highest} is not in the vocabulary")
        if self.rescale_past:
            offsets = [(slot, self.rescale_past * new.rescaled) for new in admissions for slot in new.slots]
            slots, rows = upload(np.array(offsets, np.int32), self._rope_offsets.device).unbind(1)
            self._rope_offsets.index_put_((slots,), rows)
        self.adapters.admit(admissions)
        if self.encoder_inputs and (uncached := self.encoder_inputs.admit(admissions)):
            self._encode_whole(uncached)

    def run(
        self,
        rows: Rows,
        cross_rows: Rows | None,
        apply_lora: ApplyLora | None,
        kept: Tensor | None = None,
        images: StepImages | None = None,
    ) -> tuple[Batch, Tensor]:
        """Advances the rows' slots, and returns a hidden state for every token. `kept` is for recurrent layers."""
        kernels = self.kernels
        states = self.recurrent.plan(kernels, rows, kept) if self.recurrent else None
        inputs = kernels.advance(self._tables, rows)
        if images:
            images.edit_inputs(inputs)
            rows = replace(rows, lookaheads=images.lookaheads)
        attend, attend_encoder = kernels.plan_attention(rows, self._keys), None
        if self.encoder_inputs and cross_rows:
            attend_encoder = kernels.plan_attention(cross_rows, self.encoder_inputs.keys)
        batch = self._batch(inputs, attend, attend_encoder, apply_lora, states)
        if self.received is not None:
            return batch, self._forward(batch, _RECEIVED, self.received[: len(inputs.token_ids)])
        return batch, self._forward(batch, _IMAGES, *images.embeddings) if images else self._forward(batch)

    def run_encoder(
        self, rows: Rows, keys: PageTables, inputs: Inputs, apply_lora: ApplyLora | None
    ) -> tuple[Batch, Tensor]:
        """Like `run`, for a model that is an encoder alone. Its caller lays out the inputs and their pages."""
        batch = self._batch(inputs, None, self.kernels.plan_attention(rows, keys), apply_lora)
        return batch, self._forward(batch)

    def logits(self, batch: Batch, hidden_states: Tensor) -> Tensor:
        """Computes logits. Only rank 0 samples, so the other ranks get rows with no columns."""
        return self.ranks.gather_columns(self._compute_logits(batch, hidden_states))[:, : self.vocab_size]

    def logits_of(self, batch: Batch, hidden_states: Tensor, slots: Ints) -> Tensor:
        """Computes logits for some of the step's tokens, given each one's slot, by which its adapter is found."""
        return self.logits(replace(batch, apply_lora=self.adapters.plan(slots, np.ones_like(slots))), hidden_states)

    def _run_model(self, batch: Batch, given: int = 0, *tensors: Tensor) -> Tensor:
        """Embeddings or hidden states come as arguments, since a compiled pass takes no other activations."""
        batch = replace(batch, images=ImageEmbeddings(*tensors)) if given == _IMAGES else batch
        batch = replace(batch, received=tensors[0]) if given == _RECEIVED else batch
        embed, positions = batch.kernels.embed, batch.positions
        cos_sin = {key: embed(table, positions, torch.float32, None) for key, table in self._rope_tables.items()}
        return self.model(replace(batch, cos_sin=cos_sin, rope_tables=self._rope_tables, attended=set()))

    def _make_chunked_encoder(self, model: EncoderDecoder, max_length: int, graphs: Graphs) -> ChunkedEncoder:
        return ChunkedEncoder(model, max_length, graphs, self._chunk_batch)

    def _encode_whole(self, inputs: list[tuple[int, EncoderInput, range]]) -> Tensor:
        batch, windows = self._encoder_batch(inputs), [window for _, window, _ in inputs]
        embedded = [embed_windows(self.model, windows, batch)] if isinstance(self.model, SpeechModel) else []
        encoded: Tensor = self._encode(batch, *embedded)
        return encoded

    def _encoder_batch(self, chunks: list[tuple[int, EncoderInput, range]]) -> Batch:
        assert self.encoder_inputs
        slots, rows, inputs = self.encoder_inputs.batch(chunks)
        attend = self.kernels.plan_attention(rows, self.encoder_inputs.keys)
        return self._batch(inputs, None, attend, self.adapters.plan(slots, rows.counts))

    def _batch(
        self,
        inputs: Inputs,
        attend: Attend | None,
        attend_encoder: Attend | None,
        apply_lora: ApplyLora | None,
        states: StatePlan | None = None,
    ) -> Batch:
        by_token = (inputs.token_ids, inputs.positions, inputs.slot_mapping)
        return Batch(self.kernels, self.ranks, self.dtype, *by_token, attend, attend_encoder, apply_lora, states=states)

    def _chunk_batch(self, slot: int, encoder_input: EncoderInput, chunk: range) -> Batch:
        return self._encoder_batch([(slot, encoder_input, chunk)])
