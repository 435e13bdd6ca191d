"""A model with recurrent layers, in real processes."""

import os
import signal

from support.hybrids import save_hybrid
from support.models import random_ids, reference_tokens
from support.servers import Server, streamed_tokens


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
