"""Each back end's rules for timestamps against `transformers`' logits processor."""

from types import SimpleNamespace

import pytest
import torch
import transformers

from octavo.protocol.messages.sampling import TimestampRules
from octavo.protocol.messages.steps import Admission, NewSequence, Step
from octavo.protocol.transport import codec
from octavo.worker.input_batch import InputBatch
from octavo.worker.sampling.sampler import Sampler
from support.back_ends import BACK_ENDS, kernels_named
from support.engine import make_sampling
from support.triton_kernels import DEVICE

VOCAB, END, FIRST = 2303, 1100, 1203
# A timestamp in the prompt does not count.
PROMPT = [1, FIRST + 900]
OUTPUTS = [
    [],
    [FIRST],
    [FIRST, 5],
    [FIRST, 5, FIRST + 7],
    [FIRST, 5, FIRST + 7, FIRST + 7],
    [FIRST, 5, VOCAB - 1, VOCAB - 1, 5],
]


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_the_same_tokens_are_banned(back_end):
    # Token 9 is likelier than all the timestamps together, or not, or it would be if it were not suppressed.
    cases = [(output, lead, bans) for output in OUTPUTS for lead, bans in ((8.5, []), (6.5, []), (8.5, [9]))]
    scores = torch.randn(len(cases), VOCAB, generator=torch.Generator().manual_seed(0))
    scores[:, 9] = torch.tensor([lead for _, lead, _ in cases])
    config = SimpleNamespace(no_timestamps_token_id=FIRST - 1, eos_token_id=END, max_initial_timestamp_index=50)
    processor, expected, admissions = transformers.WhisperTimeStampLogitsProcessor(config, len(PROMPT)), [], []
    for slot, (output, _, bans) in enumerate(cases):
        own = scores[slot].index_fill(0, torch.tensor(bans).long(), -torch.inf)
        expected.append(processor(torch.tensor([PROMPT + output]), own[None])[0])
        banned = [[token] for token in (*bans, FIRST - 1)]
        sampling = make_sampling(timestamps=TimestampRules(FIRST, 51, END), banned_sequences=banned)
        seqs = [NewSequence(slot, 0, 0, codec.pack(output), len(PROMPT + output))]
        admissions.append(Admission(codec.pack(PROMPT), seqs, sampling, 16))
    input_batch = InputBatch(len(cases), 16, 16, DEVICE)
    input_batch.apply(Step(0, b"", admissions, b"", b"", b"", 0))
    (sampler := Sampler(input_batch.tables, VOCAB)).admit(admissions)
    slots, scores = torch.arange(len(cases), dtype=torch.int32, device=DEVICE), scores.to(DEVICE)
    kernels_named(back_end).select(scores, slots, input_batch.tables, sampler.tables, slots.new_zeros(len(cases), 2))
    assert torch.equal(scores.cpu(), torch.stack(expected))
    assert [bool(one[5].isfinite()) for one in expected[6:9]] == [True, False, False]
