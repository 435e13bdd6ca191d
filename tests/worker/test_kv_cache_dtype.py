"""`--kv-cache-dtype` with the C++ kernels. `benchmarks/perplexity.py` measures what each type costs a real model."""

import pytest
import torch

from octavo.protocol.config.settings import Settings
from octavo.protocol.errors import StartupError
from octavo.worker.kernels.choice import choose_kv_format
from octavo.worker.kernels.interface import FP8
from octavo.worker.kernels.kv_format import KVFormat
from support.back_ends import BUILDS, threaded_library
from support.engine import Engine
from support.hybrids import save_hybrid
from support.models import make_model, random_ids, reference_beams, reference_logprobs, reference_model, save_model
from support.multimodal import GEMMA4_SMALL
from support.observing import observe, observe_on_ranks
from support.speculation import FEW, acceptance

pytestmark = pytest.mark.parametrize("build", BUILDS[:1])

# Each has a kind of cache of its own. Gemma 4's layers share KV, and are of two widths.
MODELS = {
    "llama": {},
    "gpt_oss": {"num_local_experts": 2, "num_experts_per_tok": 2},
    "t5": {},
    "gemma4": {"text_config": GEMMA4_SMALL | {"head_dim": 64, "global_head_dim": 128}},
    "qwen4_moe_text": {"num_experts": 2, "num_experts_per_tok": 2},
}
MOST_ERRORS = {"int16": 5e-3, "int8": 0.25}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    saved = {kind: str(tmp_path_factory.mktemp(kind)) for kind in [*MODELS, "hybrid"]}
    save_hybrid(saved["hybrid"])
    for kind, sizes in MODELS.items():
        model = make_model(kind, **sizes)
        for name, weight in model.named_parameters():
            if kind == "gemma4" and "q_norm" in name:  # it has no other scale on its scores
                weight.data /= 10
        model.save_pretrained(saved[kind])
    return saved


def worst_error(observed, folder):
    """Over the prompts' scores and each step's best 20, against `transformers` on the same tokens."""
    encodes, errors = reference_model(folder).config.is_encoder_decoder, []
    for seen in observed["greedy"]:
        encoder_ids, prompt = (seen["prompt"], [0]) if encodes else (None, seen["prompt"])
        expected = reference_logprobs(folder, prompt + seen["tokens"][:-1], encoder_ids)
        errors.append(torch.tensor(seen["prompt_scores"]) - expected[range(len(prompt) - 1), prompt[1:]])
        errors.append((torch.tensor(seen["top"]) - expected[len(prompt) - 1 :].topk(20).values).flatten())
    return float(torch.cat(errors).abs().max())


@pytest.mark.parametrize(
    ("settings", "is_quantised", "expected"),
    [
        ({}, False, torch.float32),
        ({}, True, torch.int16),
        ({"quantize": "int8"}, False, torch.int16),
        ({"dtype": "bfloat16"}, False, torch.int16),
        ({"dtype": "float32"}, True, torch.float32),
        ({"dtype": "float32", "quantize": "int8"}, False, torch.float32),
        ({"kv_cache_dtype": "float32"}, True, torch.float32),
        *(({"kv_cache_dtype": name}, False, torch.int16) for name in ("int16", "float16", "bfloat16")),
        *(({"kv_cache_dtype": name, "dtype": "float32"}, False, torch.int8) for name in ("int8", "fp8", "q8_0")),
    ],
)
def test_kv_is_rounded_only_if_the_weights_are_or_it_is_asked_for(build, settings, is_quantised, expected):
    dtype = getattr(torch, settings.get("dtype", "float32"))
    chosen = choose_kv_format(Settings(model="m", **settings), threaded_library(build), dtype, is_quantised)
    assert chosen == KVFormat(expected, by_head=True)


def test_other_kernels_keep_the_models_type_or_fp8_and_refuse_the_rest(build):
    def choose(name):
        return choose_kv_format(Settings(model="m", kv_cache_dtype=name), None, torch.bfloat16, True)

    assert [choose(name).dtype for name in ("auto", "bfloat16", "fp8")] == [torch.bfloat16, torch.bfloat16, FP8]
    for name in ("float16", "int8", "q8_0"):
        with pytest.raises(StartupError, match=f"--kv-cache-dtype {name} needs the CPU's own kernels.* bfloat16"):
            choose(name)


@pytest.mark.parametrize(("settings", "row_bytes"), [({"quantize": "int8"}, 36), ({"kv_cache_dtype": "q8_0"}, 20)])
def test_a_head_takes_its_integers_and_a_scale(build, tiny, settings, row_bytes, caplog):
    caplog.set_level("INFO")
    tensors = Engine.of(tiny, kv_cache_tokens=4096, **settings).runner.kv_cache.tensors
    assert sum(one.nbytes for one in tensors) == (4096 + 16) * 2 * 2 * 2 * row_bytes
    assert f"KV is kept as {str(tensors[0].dtype).removeprefix('torch.')}\n" in caplog.text


@pytest.mark.parametrize("name", MOST_ERRORS)
@pytest.mark.parametrize("kind", [*MODELS, "hybrid"])
def test_each_kind_of_cache_stays_near_transformers(build, folders, kind, name):
    observed = observe(Engine.of(folders[kind], kv_cache_dtype=name, step_tokens=24, max_length=128))
    assert 0 < worst_error(observed, folders[kind]) < MOST_ERRORS[name]
    if name == "int16":
        prompt, beams, scores = observed["search"]
        assert (beams, pytest.approx(scores, abs=5e-3)) == reference_beams(folders[kind], prompt, len(beams[0]), 3)


def test_layers_of_two_widths_still_share_pages(build, folders):
    assert sorted(Engine.of(folders["gemma4"], kv_cache_dtype="int8").runner.kv_cache.packing) == [1, 2]


def test_latents_stay_float32_and_the_log_says_so(build, tmp_path, caplog):
    caplog.set_level("INFO")
    folder = save_model(tmp_path, "glm_moe_dsa")
    assert worst_error(observe(Engine.of(folder, kv_cache_dtype="int8")), folder) < 5e-4
    assert "KV is kept as int8, but latents and indexers' keys stay float32" in caplog.text


def test_keys_and_values_that_would_overflow_float16_change_nothing(build, tmp_path):
    model = make_model()
    for attention in (layer.self_attn for layer in model.model.layers):
        for larger, smaller in ((attention.k_proj, attention.q_proj), (attention.v_proj, attention.o_proj)):
            larger.weight.data *= 2**24
            smaller.weight.data /= 2**24
    model.save_pretrained(tmp_path)
    assert worst_error(observe(Engine.of(tmp_path, kv_cache_dtype="int16")), str(tmp_path)) < MOST_ERRORS["int16"]


@pytest.mark.parametrize("name", MOST_ERRORS)
def test_a_draft_model_shares_the_pages_and_changes_no_token(build, folders, name):
    folder, prompt = folders["llama"], random_ids(250)
    plain, drafted = (Engine.of(folder, kv_cache_dtype=name, speculate=draft) for draft in ("off", folder))
    assert drafted.generate(prompt, 30, **FEW).tokens == plain.generate(prompt, 30, **FEW).tokens
    assert acceptance(drafted) > 0.9


@pytest.mark.parametrize("name", MOST_ERRORS)
def test_nan_fails_only_its_own_request(build, tiny, name):
    engine = Engine.of(tiny, kv_cache_dtype=name, kv_cache_tokens=128)
    expected = engine.generate([2] * 20, 9, scope=b"other").tokens
    engine.runner.executor.model.embed_tokens.table[330] = torch.nan
    poisoned, clean = engine.submit([2] * 20 + [330] + [2] * 19, 9), engine.submit([2] * 20, 9)
    engine.finish()
    assert "not finite" in poisoned.endings[0].reason
    assert clean.tokens == engine.generate([2] * 20, 9).tokens == expected


@pytest.mark.slow
def test_each_rank_keeps_integers_for_its_own_heads(build, folders):
    chosen = [folders[kind] for kind in ("llama", "t5", "gemma4", "hybrid")]
    for folder, observed in observe_on_ranks(chosen, 2, kv_cache_dtype="int16").items():
        assert worst_error(observed, folder) < MOST_ERRORS["int16"]
