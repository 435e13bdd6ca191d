"""generation_config.json: the request comes first, then the file, then neutral values."""

import json
import shutil

import pytest

import octavo
from support.models import random_ids, reference_tokenizer, reference_tokens
from support.servers import Server

PROMPT = random_ids(9)


def with_generation_config(tiny, tmp_path, **config):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("in_force", [True, False])
def test_the_files_defaults_are_logged_and_can_be_overridden_or_switched_off(tiny, tmp_path, in_force):
    greedy = reference_tokens(tiny, PROMPT, 12)
    folder = with_generation_config(tiny, tmp_path, top_k=1, eos_token_id=[330, 329, greedy[5]])
    with Server(folder, "--served-model-name", "mine", *([] if in_force else ["--no-model-defaults"])) as server:
        assert (server.ready().tokens(PROMPT, 12, temperature=5, model="mine") == greedy) == in_force
        assert server.tokens(PROMPT, 12, temperature=5, top_k=0) != greedy
        assert ("{'top_k': 1}" in server.log) == ("temperature does nothing" in server.log) == in_force

        [choice] = server.complete(PROMPT)["choices"]
        assert (choice["token_ids"], choice["finish_reason"]) == (greedy[: greedy.index(greedy[5]) + 1], "stop")
        assert choice["text"] == reference_tokenizer(tiny).decode(choice["token_ids"][:-1])


def test_a_bad_default_stops_start_up_by_name(tiny, tmp_path):
    with pytest.raises(octavo.StartupError, match=r"generation_config\.json: top_p"):
        octavo.serve(with_generation_config(tiny, tmp_path, top_p=7), device="cpu")
