"""The kernels of recurrent layers against their references, and the reference against the plain recurrence."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch

from octavo.protocol.messages.steps import StateRole
from octavo.worker.doctor import recurrent
from octavo.worker.doctor.layers import against_reference
from octavo.worker.doctor.recurrent import Move, Moves, ScanSizes
from octavo.worker.kernels import reference
from octavo.worker.kernels.accuracy import RandomInputs, compare
from support.back_ends import FAST_TYPED, kernels_named
from support.triton_kernels import DEVICE


@pytest.fixture(params=FAST_TYPED, ids=str)
def fault(request):
    name, dtype = request.param
    return lambda case: compare(against_reference("", case, kernels_named(name)), DEVICE, dtype)[2]


def random_moves(seed):
    """Rows of mixed lengths that store after any token, and one that stores at the ends of chunks."""
    pick = random.Random(seed)

    def move(tokens):
        kept = pick.choice([tokens, pick.randint(0, tokens)])
        return Move(tokens, pick.choice([None, StateRole.LIVE, StateRole.INITIAL]), kept, pick.randint(0, kept))

    decoding = [Move(1, StateRole.LIVE, 1), Move(1, StateRole.INITIAL, 1), move(1), move(pick.randint(2, 8))]
    return Moves(decoding, [move(pick.randint(65, 140)), move(1), Move(128, StateRole.LIVE, 128, 64), move(3)])


@pytest.mark.parametrize("case", [pytest.param(case, id=name) for _, name, case in recurrent.CASES])
def test_the_doctors_cases(fault, case):
    assert fault(case) is None


@pytest.mark.parametrize(("taps", "channels", "plain"), [(3, 21, True), (2, 40, False), (5, 7, False)])
def test_convolve(fault, taps, channels, plain):
    assert fault(partial(recurrent.convolve, taps, channels, plain, moves=random_moves(taps))) is None


@pytest.mark.parametrize("delta_rule", [True, False])
@pytest.mark.parametrize("sizes", [(4, 2, 20, 11), (1, 1, 8, 44)], ids=str)
def test_scan(fault, sizes, delta_rule):
    moves = random_moves(sum(sizes) + delta_rule)
    assert fault(partial(recurrent.scan, ScanSizes(*sizes, delta_rule), moves=moves)) is None


def scan_token_by_token(x, gates, params, memory, plan):
    """The equations of `ScanParams` in float64. It takes a single row."""
    heads, pages = params.heads, plan.pages[:, memory.first_page :]
    size, shared = heads * params.key_dim * params.value_dim, heads // params.key_heads
    [[source, *stores]], outputs, stored = plan.moves.tolist(), [], {}
    state = memory.pages[pages[source]].flatten()[:size].view(heads, params.key_dim, -1).double()
    for own, own_gates in zip(x.double(), gates.double(), strict=True):
        q, k, v = own.tensor_split([params.key_heads * params.key_dim, 2 * params.key_heads * params.key_dim])
        q, k = (one.view(params.key_heads, -1, 1).repeat_interleave(shared, dim=0) for one in (q, k))
        v = v.view(heads, 1, -1)
        step = (own_gates[-heads:] + params.step_bias).exp().log1p().clamp(params.least_step, params.most_step)
        state = state * (step * params.decay_rates).exp()[:, None, None]
        if params.delta_rule:
            q, k = (one / (one.square().sum(dim=1, keepdim=True) + 1e-6).sqrt() for one in (q, k))
            state = state + own_gates[:heads, None, None].sigmoid() * k * (v - k.mT @ state)
            outputs.append(q.mT @ state / params.key_dim**0.5)
        else:
            state = state + step[:, None, None] * k * v
            outputs.append(q.mT @ state + params.skip[:, None, None] * v)
        stored[len(outputs)] = state
    for target, after in zip(stores[::2], stores[1::2], strict=True):
        values = memory.pages[pages[target]]
        values.view(-1)[:size] = stored[after].flatten()
        memory.pages[pages[target]] = values
    return torch.stack(outputs).flatten(1).float()


@pytest.mark.parametrize("delta_rule", [True, False])
def test_the_chunked_reference_equals_the_recurrence(delta_rule):
    sizes, moves = ScanSizes(6, 2, 16, 12, delta_rule), Moves([], [Move(200, StateRole.LIVE, 190, 77)])
    chunked, plain = (
        recurrent.scan(sizes, kernels, RandomInputs(DEVICE, torch.float32), moves)
        for kernels in (reference.KERNELS, replace(reference.KERNELS, scan=scan_token_by_token))
    )
    torch.testing.assert_close(chunked, plain, atol=2e-4, rtol=2e-4)
