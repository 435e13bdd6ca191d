"""What the worker expects of a model: a decoder, or a decoder with an encoder."""

from functools import cached_property

from torch import Tensor

from octavo.worker.layers import MLP, Batch, CrossAttention, FusedMoE, Layer, Linear, VocabParallelEmbedding
from octavo.worker.layers.embedding import MissingHead
from octavo.worker.layers.norm import NormLayer


class Model(Layer):
    def forward(self, batch: Batch) -> Tensor:
        """A hidden state for every token of the batch."""
        raise NotImplementedError

    def compute_logits(self, batch: Batch, x: Tensor) -> Tensor:
        """This rank's share of the vocabulary, for those hidden states whose logits are wanted. It overwrites them."""
        raise NotImplementedError

    def final_states(self, batch: Batch, x: Tensor) -> Tensor:
        """The last hidden states, for those results of `forward` that are pooled. It overwrites them."""
        raise NotImplementedError


class CausalLM(Model):
    """An embedding, layers that each take the residual stream and return it, a norm and a head.

    No attention reads the result of a final `MLP`. So it runs with the head, only for tokens whose logits are wanted.
    In a pipeline, `layers` are those of one stage, and the embedding or the head may be another stage's.
    """

    # A family may scale its embeddings, and soft-cap its logits.
    embedding_scale = 1.0
    softcap: float | None = None

    def __init__(
        self, embed_tokens: VocabParallelEmbedding, layers: list[Layer], norm: NormLayer | None, lm_head: Linear
    ) -> None:
        self.embed_tokens, self.norm, self.lm_head = embed_tokens, norm, lm_head
        self.is_last_stage = not isinstance(lm_head, MissingHead)
        self.last_mlp = layers[-1] if self.is_last_stage and type(layers[-1]) in (MLP, FusedMoE) else None
        self.layers = layers[:-1] if self.last_mlp else layers

    def embed(self, batch: Batch) -> Tensor:
        x = self.embed_tokens(batch)
        x = x if self.embedding_scale == 1 else batch.kernels.rescale(x, self.embedding_scale, 0.0)
        return batch.images.merge(x, batch.kernels) if batch.images else x

    def first_states(self, batch: Batch) -> Tensor:
        """What this stage's first layer takes."""
        return self.embed(batch) if batch.received is None else batch.received

    def forward(self, batch: Batch) -> Tensor:
        x = self.first_states(batch)
        for layer in self.layers:
            x = layer(x, batch)
        return x

    def compute_logits(self, batch: Batch, x: Tensor) -> Tensor:
        logits = self.lm_head(self.last_mlp(x, batch) if self.last_mlp else x, batch, norm=self.norm)
        return batch.kernels.rescale(logits, 1.0, self.softcap) if self.softcap else logits

    def final_states(self, batch: Batch, x: Tensor) -> Tensor:
        x = self.last_mlp(x, batch) if self.last_mlp else x
        return self.norm(x, batch) if self.norm else x


class EncoderLayer(Layer):
    """It comes in two halves, so that a long input can pass through each of them in chunks."""

    def store_kv(self, x: Tensor, batch: Batch) -> Tensor:
        """Stores the keys and values, and returns the queries."""
        raise NotImplementedError

    def forward(self, x: Tensor, queries: Tensor, batch: Batch) -> Tensor:
        raise NotImplementedError


class EncoderDecoder(CausalLM):
    """Its `forward` is the decoder's. The encoder runs once for each request, and leaves only cross-attention's KV.

    In a pipeline, only the first stage has the encoder's embedding and layers.
    """

    embed_encoder_input: Layer
    encoder_layers: list[EncoderLayer]
    encoder_norm: NormLayer | None = None

    def store_cross_attention(self, x: Tensor, batch: Batch) -> None:
        """Takes the last encoder layer's output."""
        encoded = self.encoder_norm(x, batch) if self.encoder_norm else x
        for layer in self._cross_attentions:
            layer.store(encoded, batch)

    @cached_property
    def _cross_attentions(self) -> list[CrossAttention]:
        return self.find(CrossAttention)

    def encode(self, batch: Batch, embedded: Tensor | None = None) -> Tensor:
        """Also returns the last encoder layer's output, for a pipeline's later stages."""
        x = self.embed_encoder_input(batch) if embedded is None else embedded
        for layer in self.encoder_layers:
            x = layer(x, layer.store_kv(x, batch), batch)
        self.store_cross_attention(x, batch)
        return x


class SpeechModel(EncoderDecoder):
    """Its encoder reads a window of sound. So `embed_encoder_input` takes [frames, mel bins] before the batch."""

    # The positions in a window, the frames in a position, and the mel bins in a frame.
    window_shape: tuple[int, int, int]
