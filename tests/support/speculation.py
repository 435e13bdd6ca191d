"""A mix of requests whose tokens and scores speculation must not change."""

import torch

from octavo.protocol.messages.grammars import TokenBytes
from support.engine import CLIENT, Engine
from support.grammars import BYTES
from support.models import random_ids

# A bias towards a few tokens makes a random model repeat itself, so that some draft tokens are accepted.
FEW = {"logit_bias": {5: 30.0, 6: 30.0}}
LOOP = [10, 11, 12, 13, 14, 15, 16]
# The model goes round these tokens for ever.
LOOPING = {"biased_sequences": [[LOOP[place - 1], LOOP[place]] for place in range(7)], "sequence_biases": [99.0] * 7}
SAMPLING_PARAMS = [
    {"logprobs": 2},
    {"temperature": 1.0, "seed": 1, "logprobs": 0},
    FEW | {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "seed": 2, "seqs": 2},
    FEW | {"frequency_penalty": 0.4, "repetition_penalty": 1.05},
    FEW | {"min_new_tokens": 21, "stop_sequences": [[5, 5, 5], [6, 5], [6, 6]]},
    FEW | {"no_repeat_ngram_size": 4, "last_token_id": 9, "score_prompt": True},
    {"seqs": 3, "beams": {}},
]


def run(engine, all_params=SAMPLING_PARAMS, **more):
    """Each starts while the one before it is in mid-stream."""
    outcomes = []
    for place, params in enumerate(all_params):
        outcomes.append(engine.submit(random_ids(5 + 9 * place), 40 - place, **params, **more))
        for _ in range(6):
            engine.turn()
    engine.finish()
    scores = [[own.logprob for own in one.scores] + one.prompt_scores + one.beam_scores for one in outcomes]
    return [(one.seqs, one.reasons, one.endings) for one in outcomes], torch.cat(list(map(torch.tensor, scores)))


def assert_same(actual, expected):
    assert actual[0] == expected[0]
    torch.testing.assert_close(actual[1], expected[1], atol=5e-4, rtol=0)


def acceptance(engine):
    load = engine.scheduler.load()
    return load.accepted_tokens / load.guessed_tokens


def constrained_engine(folder, token_bytes=BYTES, **settings):
    engine = Engine.of(folder, **settings)
    engine.scheduler.handle(CLIENT, TokenBytes(token_bytes))
    return engine
