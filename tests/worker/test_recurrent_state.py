"""Every feature works with recurrent layers, and their states are kept where a next request wants them."""

import pytest

from octavo.protocol.errors import StartupError
from support.adapters import peft_tokens, save_adapter
from support.engine import Engine
from support.hybrids import save_hybrid
from support.models import random_ids, reference_beams, reference_tokens, save_model
from support.parity import assert_matches_reference
from support.speculation import acceptance, assert_same, run


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return save_hybrid(tmp_path_factory.mktemp("hybrid"), max_position_embeddings=2048)


@pytest.mark.parametrize("settings", [{"step_tokens": 24}, {"cpu_kernels": "torch"}], ids=str)
def test_logits_tokens_and_beams_equal_transformers(hybrid, settings):
    assert_matches_reference(Engine.of(hybrid, **settings), hybrid, lengths=(150, 5, 17, 1))


def test_choices_and_beams_fork_from_one_prefill(hybrid):
    engine, prompt = Engine.of(hybrid), random_ids(100)
    assert engine.generate(prompt, 20, seqs=3).seqs == [reference_tokens(hybrid, prompt, 20)] * 3
    assert sum(sum(memoryview(step.counts).cast("i")[step.decode_rows :]) for step in engine.steps) == 96 + 3 * 4
    for length in (96, 97, 100):
        search = engine.generate(prompt[:length], 20, seqs=3, beams={})
        assert search.seqs == reference_beams(hybrid, prompt[:length], 20, 3)[0]
        assert search.cached_tokens >= 80


def test_preempted_requests_give_the_same_tokens(hybrid):
    engine = Engine.of(hybrid, kv_cache_tokens=1024, max_length=256, step_tokens=32)
    prompts = [random_ids(30 + 7 * place) for place in range(5)]
    search = engine.submit(prompts[0], 50, 2, beams={})
    outcomes = [engine.submit(prompt, 120) for prompt in prompts]
    engine.finish()
    assert engine.scheduler.load().preemptions > 0
    roomy = Engine.of(hybrid)
    assert [one.tokens for one in outcomes] == [roomy.generate(prompt, 120).tokens for prompt in prompts]
    assert search.seqs == roomy.generate(prompts[0], 50, seqs=2, beams={}).seqs


@pytest.mark.parametrize(
    "settings", [{}, {"speculate": "ngram", "cpu_kernels": "torch", "kv_cache_dtype": "fp8"}], ids=str
)
def test_choices_that_yield_to_small_requests_keep_their_tokens_and_prompt_scores(hybrid, settings):
    engine, roomy = (Engine.of(hybrid, max_length=128, max_sequences=slots, **settings) for slots in (4, 16))
    large = {"prompt": random_ids(50), "new_tokens": 60, "seqs": 4, "temperature": 1.0, "seed": 1, "score_prompt": True}
    outcome = engine.submit(**large)
    for seed in range(3):
        for _ in range(12):
            engine.turn()
        engine.submit(random_ids(9, seed), 5)
    engine.finish()
    expected = roomy.generate(**large)
    assert outcome.endings == [None] and engine.scheduler.load().preemptions > 0
    assert (outcome.seqs, outcome.prompt_scores) == (expected.seqs, pytest.approx(expected.prompt_scores, abs=5e-4))


def test_every_proposer_gives_the_tokens_and_scores_of_a_plain_run(hybrid, tmp_path):
    expected, rates = run(Engine.of(hybrid, speculate="off")), []
    for proposer in (save_model(tmp_path, "gpt2"), "ngram", hybrid):
        assert_same(run(engine := Engine.of(hybrid, speculate=proposer, max_length=128)), expected)
        rates.append(acceptance(engine))
    assert 0 < rates[1] < 1 and rates[0] < rates[2]


def test_a_recurrent_draft_model_follows_the_accepted_tokens(hybrid):
    """As its own draft model it is always right, unless its state has gone astray."""
    engine = Engine.of(hybrid, speculate=hybrid)
    engine.generate(random_ids(40), 150)
    assert acceptance(engine) > 0.9


@pytest.mark.parametrize("speculate", ["off", "ngram"])
@pytest.mark.parametrize("drops_reasoning", [False, True])
def test_a_ten_turn_chat_recomputes_at_most_64_tokens_of_its_history(hybrid, drops_reasoning, speculate):
    engine, history, computed = Engine.of(hybrid, speculate=speculate), random_ids(70), []
    for turn in range(10):
        prompt = history + random_ids(3 + 5 * turn, turn) + [7, 8, 9]
        answer = engine.generate(prompt, 9 + 13 * turn, logit_bias={5: 3.0})
        same = next((at for at, pair in enumerate(zip(computed, prompt, strict=False)) if len({*pair}) > 1), None)
        assert (len(computed) if same is None else same) - answer.cached_tokens <= 64
        computed = prompt + answer.tokens
        history = prompt[:-2] + answer.tokens[-6:] if drops_reasoning else computed
    assert answer.tokens == Engine.of(hybrid).generate(prompt, len(answer.tokens), logit_bias={5: 3.0}).tokens


def test_the_default_cache_keeps_a_chats_checkpoints_where_a_state_outweighs_the_longest_sequence(tmp_path):
    engine = Engine.of(save_hybrid(tmp_path, linear_key_head_dim=128), max_sequences=1, max_length=256)
    engine.generate(prompt := random_ids(90), 150)
    assert engine.generate(prompt[:-2] + random_ids(20), 1).cached_tokens == 64


def test_prompts_that_part_leave_a_checkpoint_there_even_when_they_arrive_together(hybrid):
    engine, prompts = Engine.of(hybrid, step_tokens=2048), [random_ids(200) + random_ids(70, one) for one in range(4)]
    outcomes = [engine.submit(prompt, 4) for prompt in prompts]
    engine.finish()
    assert [one.cached_tokens for one in outcomes] == [0, 0, 192, 192]
    assert [one.tokens for one in outcomes] == [reference_tokens(hybrid, prompt, 4) for prompt in prompts]


def test_an_adapter_changes_the_recurrent_layers_and_shares_no_state_with_the_base(hybrid, tmp_path):
    adapter, prompt = save_adapter(hybrid, tmp_path, r=4, target_modules="all-linear"), random_ids(70)
    engine = Engine.of(hybrid, lora_slots=1)
    assert engine.generate(prompt, 8).tokens == reference_tokens(hybrid, prompt, 8)
    adapted = engine.generate(prompt, 8, adapter=engine.store(adapter))
    assert (adapted.tokens, adapted.cached_tokens) == (peft_tokens(hybrid, adapter, prompt, 8), 0)


def test_a_state_takes_the_pages_that_its_size_implies(hybrid):
    page_floats, scan_floats, conv_floats = 16 * 2 * 2 * 32, 6 * 16 * 24, 3 * (2 * 3 * 16 + 6 * 24)
    pages = 2 * (-(-scan_floats // page_floats) + -(-conv_floats // page_floats))
    assert Engine.of(hybrid).capacity.state_pages == pages
    with pytest.raises(StartupError, match=f"state takes as much of the KV cache as {16 * pages} tokens"):
        Engine.of(hybrid, kv_cache_tokens=32 * pages)
