"""`--quantize int4`, GGUF's types and an 8-bit cache on the GPU path: on the card, or else under the interpreter."""

import signal

import numpy as np
import pytest

from octavo.protocol.config.settings import Settings
from octavo.protocol.config.tuning import Tuning
from octavo.protocol.errors import StartupError
from octavo.protocol.messages.diagnosis import TimeModel
from octavo.worker.kernels.interface import Packed
from octavo.worker.loader.matrices import Int4Matrix
from octavo.worker.tuning import model as tuning
from octavo.worker.tuning import timing
from support.card import stand_in
from support.engine import Engine
from support.gguf_files import LLAMA_METADATA, llama_tensors, write_gguf
from support.gguf_models import with_random_blocks
from support.models import smallest_model
from support.triton_kernels import DEVICE, IS_HOPPER, triton_kernels

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]  # padding holds any value
SMALL = {"dtype": "float16", "max_sequences": 1, "step_tokens": 8, "max_length": 16, "kv_cache_tokens": 64}
PATHS = [[], ["matmuls"]] if DEVICE.type == "cpu" or IS_HOPPER else [[]]
PROMPT = [3, 9, 4]
TYPES = {"token_embd": "Q4_0", "attn_q": "Q4_0", "attn_k": "Q4_K", "attn_v": "Q6_K", "attn_output": "IQ4_XS"}
TYPES |= {"ffn_gate": "Q5_1", "ffn_up": "Q5_1", "ffn_down": "Q4_0"}


@pytest.fixture
def on_the_gpu(monkeypatch):
    """The stand-in patches this process, so a test starts its engine for the CPU first."""
    triton_kernels()

    def start(model, **settings):
        if DEVICE.type == "cpu":
            stand_in(monkeypatch, 90, checked=False)
        monkeypatch.setattr(Int4Matrix, "_unpacked", lambda *_: pytest.fail("a whole matrix was unpacked"))
        return Engine.of(model, device=DEVICE.type, **SMALL | settings)

    return start


@pytest.fixture(scope="module")
def gguf_files(tmp_path_factory):
    """One with a mix of types and a tied head, and one with the same weights in floats."""
    metadata = LLAMA_METADATA | {"llama.embedding_length": 256, "llama.feed_forward_length": 256}
    shapes = {name: (32 if "embd" in name else 256, 256)[-one.ndim :] for name, one in llama_tensors().items()}
    tensors = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    return with_random_blocks(write_gguf(tmp_path_factory.mktemp("gguf") / "model.gguf", metadata, tensors), TYPES)


def scores(engine):
    """Those of the prompt, and of a step that reads the cache."""
    outcome = engine.generate(PROMPT, 2, logprobs=0, score_prompt=True, logit_bias={5: 100.0})
    return outcome.prompt_scores + [one.logprob for one in outcome.scores]


@pytest.mark.parametrize("trials", PATHS, ids=str)
def test_a_gguf_file_stays_packed_with_its_tied_embedding_and_gives_the_cpus_scores(on_the_gpu, gguf_files, trials):
    packed, unpacked = gguf_files
    expected, engine = scores(Engine.of(unpacked)), on_the_gpu(packed, gpu_trial=trials)
    model = engine.runner.executor.model
    assert isinstance(model.embed_tokens.table, Packed)
    assert model.embed_tokens.table is model.lm_head.matrix.as_table()
    assert scores(engine) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(("trials", "cache"), [([], "fp8"), (PATHS[-1], "auto")], ids=str)
def test_int4_gives_the_scores_of_the_torch_kernels(on_the_gpu, trials, cache, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 32, "tie_word_embeddings": True}
    folder, settings = smallest_model(tmp_path, spread=0.1, **sizes), {"quantize": "int4", "kv_cache_dtype": cache}
    floats, expected = (scores(Engine.of(folder, cpu_kernels="torch", **given)) for given in ({}, settings))
    assert floats != pytest.approx(expected, abs=0.05)
    assert scores(on_the_gpu(folder, gpu_trial=trials, **settings)) == pytest.approx(expected, abs=0.05)


def test_a_cache_of_integers_is_refused_with_the_types_that_a_gpu_has(on_the_gpu, tiny):
    with pytest.raises(StartupError, match=r"int8 needs the CPU's own kernels.* float16, like the model, or fp8"):
        on_the_gpu(tiny, kv_cache_dtype="int8")


def test_tuning_tries_tiles_for_each_type_in_a_gguf_file(gguf_files, monkeypatch):
    if DEVICE.type == "cpu":
        stand_in(monkeypatch, checked=False)
    monkeypatch.setattr(timing, "least_seconds", lambda _: 1.0)
    monkeypatch.setattr(signal, "alarm", lambda _: None)
    settings = Settings(model=gguf_files[0], device=DEVICE.type, enforce_eager=True, **SMALL)
    candidates = tuning.time_model(TimeModel(settings, Tuning())).candidates
    layers = {(one.shape.weights, one.shape.rows) for candidate in candidates for one in candidate.attempts}
    assert layers >= {("int4", 256), ("q4_k", 256), ("q6_k", 256), ("iq4_xs", 256), ("q5_1", 512)}
