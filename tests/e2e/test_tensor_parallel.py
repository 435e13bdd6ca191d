import pytest
import torch

import octavo
from support.grammars import END
from support.models import GPT2, SMOL, random_ids, reference_logprobs, reference_tokenizer, reference_tokens, save_model
from support.parity import VARIANTS
from support.servers import Server, alive

TEXTS = [
    "Once upon a time, in a village at the foot of a mountain, there lived an old clockmaker who",
    "def add(a, b):",
]


@pytest.mark.parametrize(("name", "ranks"), [(GPT2, 3), (SMOL, 2)])
def test_greedy_tokens_equal_transformers_with_preemption_and_prefix_hits(name, ranks):
    prompts = [reference_tokenizer(name).encode(text) for text in TEXTS]
    expected = [reference_tokens(name, prompt, 14) for prompt in prompts]
    with octavo.serve(name, tensor_parallel=ranks, device="cpu", kv_cache_tokens=64, speculate="off") as client:
        results = client.generate(TEXTS, max_new_tokens=14, ignore_eos=True)
        assert [result.token_ids for result in results] == expected
        assert client.status()["preemptions"]
        [again] = client.generate(TEXTS[0], max_new_tokens=14, ignore_eos=True)
        assert (again.token_ids, again.cached_tokens) == (expected[0], 16)
        with pytest.raises(octavo.RequestError, match="prompt: has no tokens"):
            client.generate("")


@pytest.mark.parametrize(("variant", "ranks"), [("starcoder with MHA", 4), ("qwen2", 3)])
def test_logits_match_where_heads_do_not_divide_and_a_draft_model_guesses(variant, ranks, tmp_path):
    model_type, overrides = VARIANTS[variant]
    folder, prompt = save_model(tmp_path, model_type, **overrides), random_ids(50)
    with octavo.serve(folder, tensor_parallel=ranks, device="cpu", step_tokens=16, speculate=str(folder)) as client:
        sampling = {"temperature": 1.0, "seed": 1, "ignore_eos": True}
        [result] = client.generate(prompt, max_new_tokens=8, logprobs=0, prompt_logprobs=True, **sampling)
        [score] = client.score(prompt[:20], [prompt[20:]])
        assert client.status()["accepted_tokens"]
    tokens = prompt + result.token_ids
    expected = reference_logprobs(folder, tokens)[range(57), tokens[1:]]
    ours = torch.tensor(result.prompt_logprobs + [entry.logprob for entry in result.logprobs])
    torch.testing.assert_close(ours, expected, atol=5e-4, rtol=0)
    assert score.logprob == pytest.approx(expected[19:49].sum().item(), abs=5e-3)


def test_two_ranks_encode_a_long_input_over_several_steps(tmp_path):
    folder, prompt = save_model(tmp_path, "t5"), random_ids(600)
    with octavo.serve(folder, tensor_parallel=2, device="cpu", step_tokens=64) as client:
        [result] = client.generate(prompt, max_new_tokens=4, temperature=1.0, logprobs=0, ignore_eos=True)
    expected = reference_logprobs(folder, [0, *result.token_ids[:-1]], prompt)[range(4), result.token_ids]
    assert [entry.logprob for entry in result.logprobs] == pytest.approx(expected.tolist(), abs=5e-4)


def test_two_ranks_give_one_reply_log_nothing_and_leave_nothing_when_a_client_stops_them(tiny):
    with Server(tiny, "--tensor-parallel", 2) as server:
        client, processes = server.ready().sdk(), server.children()
        workers = [actor for actor in server.status()["actors"] if actor["role"] == "worker"]
        assert [(actor["replica"], actor["rank"], actor["state"]) for actor in workers] == [
            (0, 0, "ready"),
            (0, 1, "ready"),
        ]
        [result] = client.generate(random_ids(9), max_new_tokens=5)
        assert (result.prompt_tokens, result.finish_reason) == (9, "length")
        assert result.token_ids == reference_tokens(tiny, random_ids(9), 5)
        client.stop()
        assert not alive(processes)
        assert server.process.wait() == 0
        assert {line.split()[1] for line in server.log.splitlines()} == {"INFO"}


def test_two_ranks_take_forced_and_repeated_tokens_as_drafts(tiny):
    """Sixteen choices leave no room for drafts, and the first of them is sampled as a lone one is."""
    options = {"regex": "([a-c]{2} and so it goes on, ){4}", "temperature": 1.0, "seed": 1, "stop_token_ids": [END]}
    with octavo.serve(tiny, tensor_parallel=2, device="cpu") as client:
        plain = client.generate([1], max_new_tokens=80, logprobs=0, num_return_sequences=16, **options)[0]
        assert not client.status()["guessed_tokens"]
        [drafted] = client.generate([1], max_new_tokens=80, logprobs=0, **options)
        assert client.status()["accepted_tokens"] > 60
    assert drafted.token_ids == plain.token_ids
    ours, expected = ([entry.logprob for entry in result.logprobs] for result in (drafted, plain))
    assert ours == pytest.approx(expected, abs=5e-4)
