"""A model with recurrent layers, in real processes."""

import itertools
import operator
import os
import re
import signal

from support.hybrids import save_hybrid
from support.models import random_ids, reference_tokens
from support.servers import Server, streamed_tokens
from support.templates import real_templates


def test_ten_turns_under_qwens_template_recompute_at_most_64_tokens_of_their_history(tmp_path):
    """The template drops earlier reasoning. Every second answer follows a grammar, and has none."""
    model, messages, computed = save_hybrid(tmp_path, max_position_embeddings=4096), [], []
    (tmp_path / "chat_template.jinja").write_text(real_templates()["Qwen3.5-4B"])
    with Server(model) as server:
        server.ready()
        for turn in range(10):
            messages.append({"role": "user", "content": "Why? " * (turn + 1)})
            extra = {"return_token_ids": True, "chat_template_kwargs": {"enable_thinking": not turn % 2}}
            if turn % 2:
                extra |= {"structured_outputs": {"regex": "[a-z]{90}"}, "stop_token_ids": [330]}
            reply = server.openai.chat.completions.create(
                model=model, messages=messages, max_tokens=90, seed=turn, extra_body=extra
            )
            asked = {"messages": messages, "chat_template_kwargs": extra["chat_template_kwargs"]}
            prompt, [choice] = server.call("/tokenize", asked)[1]["tokens"], reply.choices
            known = sum(itertools.takewhile(bool, map(operator.eq, computed, prompt)))
            assert known - reply.usage.prompt_tokens_details.cached_tokens <= 64
            assert known >= 100 * turn - 100
            assert not turn % 2 or re.fullmatch("[a-z]{90}", choice.message.content)
            computed = prompt + choice.token_ids
            messages.append({"role": "assistant", "content": choice.message.content or "Because."})


def test_streams_on_two_ranks_with_a_recurrent_draft_model_go_through_a_kill_unchanged(tmp_path):
    model, prompt = save_hybrid(tmp_path), random_ids(70)

    def open_streams():
        return [
            server.openai.completions.create(
                model=model, prompt=prompt, stream=True, max_tokens=150, extra_body=more | {"return_token_ids": True}
            )
            for more in ({"temperature": 0}, {"temperature": 1.0, "seed": 1}, {"num_beams": 3})
        ]

    with Server(model, "--tensor-parallel", 2, "--speculate", model) as server:
        server.ready()
        expected = list(map(streamed_tokens, open_streams()))
        assert expected[0][:20] == reference_tokens(model, prompt, 20)
        while not server.status()["preemptions"]:  # again, if the streams were too quick to be caught
            victim, streams = server.pids("worker")[-1], open_streams()
            first = next(streams[0])
            os.kill(victim, signal.SIGKILL)
            assert list(map(streamed_tokens, [[first, *streams[0]], *streams[1:]])) == expected
            server.wait_until_whole()
        assert server.status()["accepted_tokens"] and not server.status()["kv_pages_in_use"]
