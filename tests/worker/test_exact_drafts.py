"""The CPU's kernels give draft tokens the scores of single steps to the last bit, which the default relies on.

Where inputs or KV are rounded, a difference of one ulp would grow until it changed tokens. Rounding also hides most
such differences in a short run, so the families run in float32.
"""

import pytest

from support.engine import Engine
from support.hybrids import HYBRIDS, save_hybrid
from support.models import random_ids, save_model
from support.speculation import LOOP, LOOPING

KINDS = ["llama", "gemma2", "gemma4", "gpt2", "gpt_oss", "qwen3_moe", "t5", "deepseek_v3", "glm_moe_dsa"]
KINDS += ["qwen3_next", "nemotron_h", "lfm2"]
ROUNDED = [{"quantize": "int8"}, {"quantize": "int4"}, {"dtype": "bfloat16", "kv_cache_dtype": "int8"}]


@pytest.mark.parametrize(
    ("kind", "settings"), [*((kind, {}) for kind in KINDS), *(("llama", one) for one in ROUNDED)], ids=str
)
def test_scores_are_the_same_to_the_last_bit(kind, settings, tmp_path):
    folder = (save_hybrid if kind in HYBRIDS else save_model)(tmp_path, kind)
    on, off = (Engine.of(folder, speculate=one, max_length=512, **settings) for one in ("auto", "off"))
    # The second prompt's loop goes another way than the answer's, so that some drafts are rejected.
    for prompt in (random_ids(3) + LOOP, random_ids(230) + [*LOOP[:6], 9] * 3 + LOOP[:1]):
        options = LOOPING | {"logprobs": 5, "first_token_id": LOOP[1]}
        ours, expected = (engine.generate(prompt, 70, **options) for engine in (on, off))
        assert (ours.tokens, ours.scores) == (expected.tokens, expected.scores)
    assert on.scheduler.load().accepted_tokens > 60
