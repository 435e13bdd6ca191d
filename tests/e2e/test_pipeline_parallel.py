"""Deployments with stages. `tests/worker/test_pipeline.py` has the features, and `test_recovery.py` kills stages."""

import numpy as np
import pytest
import torch
import transformers

import octavo
from support import pooling
from support.hybrids import save_hybrid
from support.models import random_ids, reference_tokens
from support.servers import Server, wait_until


def test_a_hybrid_on_stages_takes_its_prompt_from_the_folder_after_a_restart(tmp_path):
    layers = {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}
    folder, prompt = save_hybrid(tmp_path / "model", **layers), random_ids(100)
    flags = ("-pp", 2, "--kv-offload-folder", tmp_path / "kv", "--kv-offload-gb", 0.01, "--step-tokens", 64)
    for has_run in (False, True):
        with Server(folder, *flags) as server, server.ready().sdk() as client:
            [result] = client.generate(prompt, max_new_tokens=8, ignore_eos=True)
            assert result.token_ids == reference_tokens(folder, prompt, 8)
            assert (result.cached_tokens >= 64) == has_run
            workers = [actor for actor in client.status()["actors"] if actor["role"] == "worker"]
            assert [(actor["rank"], actor["weight_bytes"] > 0) for actor in workers] == [(0, True), (1, True)]
            server.assert_healthy()
            client.stop()
            assert wait_until(lambda: server.process.poll() is not None)


def test_a_decoder_embeds_on_stages(tmp_path):
    folder, inputs = pooling.save_checkpoint(tmp_path, "qwen3"), [list(range(5, 5 + size)) for size in (3, 70, 20)]
    settings = {"task": "embed", "pooling": "lasttoken", "step_tokens": 32, "device": "cpu"}
    with octavo.serve(folder, pipeline_parallel=2, **settings) as client:
        ours = np.array(client.embed(inputs))
    model = transformers.AutoModel.from_pretrained(folder)
    with torch.no_grad():
        states = torch.stack([model(torch.tensor([ids])).last_hidden_state[0, -1] for ids in inputs])
    np.testing.assert_allclose(ours, states, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"pipeline_partition": "1,1"}, "lists 2 stages, and pipeline_parallel is 1"),
        ({"pipeline_parallel": 2, "pipeline_partition": "2,0"}, "must be a number of layers for each stage"),
        ({"pipeline_parallel": 16, "tensor_parallel": 16}, "times tensor_parallel may be at most 128"),
        ({"pipeline_parallel": 2, "device": "cuda:0"}, "times pipeline_parallel times replicas is 2"),
        ({"pipeline_para_size": 2}, "Did you mean pipeline_parallel"),
    ],
)
def test_bad_settings_are_named(bare, settings, cause):
    with pytest.raises(octavo.StartupError, match=cause):
        octavo.serve(bare, **settings)
