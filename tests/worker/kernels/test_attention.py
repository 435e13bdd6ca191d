"""Each back end against attention written out for one sequence at a time."""

import dataclasses
import functools

import numpy as np
import pytest
import torch

from octavo.protocol.errors import StartupError
from octavo.worker.kernels import choice, reference
from octavo.worker.kernels.interface import FP8, AttentionParams, CacheIndirection, PageTables, Rows
from support.back_ends import BACK_ENDS, BUILDS, kernels_named
from support.triton_kernels import DEVICE, HALF_TYPES, pretend_card, reference_varlen, triton_kernels

PAGE = 16
BIAS = torch.randn(4, 41, generator=torch.Generator().manual_seed(1)).to(DEVICE)
KINDS = {
    "mha": AttentionParams(2, 2, 16, 0.25),
    "gqa": AttentionParams(6, 2, 32, 0.2, page_table=2),
    "mqa, a group wider than a tile": AttentionParams(20, 1, 16, 0.25),
    "odd head size": AttentionParams(3, 1, 24, 0.2),
    "wide heads": AttentionParams(1, 1, 160, 0.1),
    "window": AttentionParams(4, 2, 16, 0.25, window=21, page_table=1),
    "chunks": AttentionParams(4, 2, 16, 0.25, window=16, chunked=True),
    "softcap": AttentionParams(4, 2, 16, 1.0, softcap=2.5),
    "position bias": AttentionParams(4, 2, 16, 1.0, bias=BIAS),
    "encoder": AttentionParams(4, 4, 16, 1.0, causal=False, bias=BIAS),
    "sinks": AttentionParams(4, 2, 16, 0.25, window=150, sinks=BIAS[:, 0] + 2),
    "local encoder": AttentionParams(4, 4, 16, 0.25, causal=False, window=9),
    "cross": AttentionParams(4, 2, 16, 0.25, causal=False),
    "images": AttentionParams(4, 2, 16, 0.25, bidirectional_images=True),
    "images and a window": AttentionParams(4, 2, 16, 0.25, window=9, bidirectional_images=True),
}
# (queries, keys) for each row. The first three decode, one of them several tokens at once.
MIXED = [(1, 1), (1, 300), (3, 130), (37, 37), (18, 83), (1, 16)]


def image_numbers(count):
    """The image of each of a row's queries, or 0. A prompt starts inside one, and its second ends with the row."""
    places = torch.arange(count)
    return ((places < count // 8) + 2 * (places >= count // 3)) * (count > 3)


def make_case(params, dtype, shapes=MIXED, decode_rows=3, beams=False):
    """Pages are shuffled, and every part of the cache that no row owns holds NaN."""
    random = torch.Generator().manual_seed(0)
    counts, lengths = np.array(shapes, np.int32).T
    width = -(-int(lengths.max()) // PAGE)
    slots = torch.randperm(len(shapes), generator=random)
    pages = torch.randperm(len(shapes) * width, generator=random).view(-1, width)
    # Past its fork, each of a beam's positions lies in the page of any row.
    forks = torch.randint(3, (len(shapes),), generator=random) * PAGE if beams else torch.full((len(shapes),), 2**30)
    indirection = torch.randint(len(shapes), (len(shapes), width * PAGE), generator=random)
    cache = torch.full((pages.numel() * PAGE, 2, params.kv_heads, params.head_dim), torch.nan)
    indices = []
    for slot, length in zip(slots, lengths, strict=True):
        positions = torch.arange(length)
        own = pages[torch.where(positions < forks[slot], slot, indirection[slot, positions]), positions // PAGE]
        indices.append(own * PAGE + positions % PAGE)
        cache[indices[-1]] = torch.randn(length, *cache.shape[1:], generator=random)
    slot_lengths = torch.zeros(len(shapes), dtype=torch.int32).index_copy_(0, slots, torch.tensor(lengths))
    starts = torch.tensor([0, *counts.cumsum()])
    # The host's idea of a decoding row's length is only an upper bound.
    bounds = lengths + 2 * (np.arange(len(shapes), dtype=np.int32) < decode_rows)
    slots, starts, slot_lengths, pages, forks, indirection = (
        tensor.to(DEVICE, torch.int32) for tensor in (slots, starts, slot_lengths, pages, forks, indirection)
    )
    qkv = torch.randn(int(counts.sum()), params.heads + 2 * params.kv_heads, params.head_dim, generator=random)
    # Every case has them, since the layers that are not bidirectional must ignore them.
    lookaheads = [((own[:, None] == own) & (own > 0)).triu(1).sum(1) for own in map(image_numbers, counts)]
    rows, keys = (
        Rows(slots, starts, decode_rows, counts, bounds, torch.cat(lookaheads).to(DEVICE, torch.int32)),
        PageTables(
            slot_lengths,
            torch.stack([pages.roll(1)] * params.page_table + [pages]),
            PAGE,
            CacheIndirection(forks, indirection) if beams else None,
        ),
    )
    return rows, keys, qkv.to(DEVICE, dtype)[:, : params.heads], cache.to(DEVICE, dtype), indices


def written_out(params, queries, cache, indices, counts):
    outputs = []
    for q, own in zip(queries.double().split(counts.tolist()), indices, strict=True):
        k, v = cache[own].double().repeat_interleave(params.heads // params.kv_heads, dim=2).unbind(1)
        scores = torch.einsum("qhd,khd->hqk", q, k) * params.scale
        distances = (torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]).to(DEVICE)
        if params.softcap:
            scores = params.softcap * torch.tanh(scores / params.softcap)
        if params.bias is not None:
            scores = scores + params.bias[:, distances.clamp(-20, 20) + 20]
        if params.causal:
            images = torch.cat([torch.zeros(len(k) - len(q)), image_numbers(len(q))]).to(DEVICE)
            together = (images[-len(q) :, None] == images) & (images > 0) & params.bidirectional_images
            scores[:, (distances > 0) & ~together] = -torch.inf
        if params.window:
            scores[:, (-distances if params.causal else distances.abs()) >= params.window] = -torch.inf
        if params.chunked:
            chunks = torch.arange(len(k), device=DEVICE) // params.window
            scores[:, chunks != chunks[-len(q) :, None]] = -torch.inf
        total = scores.exp().sum(-1, keepdim=True) + (0 if params.sinks is None else params.sinks.exp()[:, None, None])
        outputs.append(torch.einsum("hqk,khd->qhd", scores.exp() / total, v))
    return torch.cat(outputs).float()


def check(plan, params, dtype=torch.float32, cache_dtype=None, **case):
    rows, keys, queries, cache, indices = make_case(params, dtype, **case)
    cache = cache.to(cache_dtype or dtype)
    tolerance = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}[dtype]
    expected = written_out(params, queries, cache.float(), indices, rows.counts)
    if params.window and not case.get("beams"):  # the pages behind a window are freed, and may hold anything
        for own, count in zip(indices, rows.counts.tolist(), strict=True):
            cache[own[: max(len(own) - count - params.window + 1, 0)]] = torch.nan
    torch.testing.assert_close(plan(rows, keys)(queries, cache, params).float(), expected, atol=tolerance, rtol=0)


@pytest.fixture(params=BACK_ENDS)
def plan(request):
    return kernels_named(request.param).plan_attention


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_of_attention_over_a_mixed_batch(plan, name):
    check(plan, KINDS[name])


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
@pytest.mark.parametrize("name", ["reference", "triton"])
def test_half_precision(name, dtype):
    check(kernels_named(name).plan_attention, KINDS["gqa"], dtype)


@pytest.mark.parametrize(("name", "capability"), [("reference", 0), ("triton", 80), ("triton", 89)])
def test_an_fp8_cache(name, capability, monkeypatch):
    pretend_card(monkeypatch, capability)
    check(kernels_named(name).plan_attention, KINDS["gqa"], torch.float16, FP8, shapes=MIXED[2:5], decode_rows=1)


@pytest.mark.parametrize("name", ["gqa", "encoder", "sinks"])
def test_listed_work_splits_a_short_prompt_after_a_long_prefix(name):
    params = dataclasses.replace(KINDS[name], heads=4, kv_heads=1)
    check(triton_kernels().plan_attention, params, shapes=[*MIXED[:3], (18, 530), (5, 5)], beams=True)


@pytest.mark.parametrize("seed", range(4))
def test_listed_work_covers_each_tile_once_in_even_shares(seed):
    triton_kernels()
    from octavo.worker.kernels.triton.work_list import list_work

    random, shares, splits, group = np.random.default_rng(seed), 60, 32, 4
    counts = random.choice([0, 1, 1, 5, 40], size := [2, 9, 20, 300][seed]).astype(np.int32)
    lengths = np.where(np.arange(size) == 1, 100_000, counts + random.integers(0, 900, size))
    slots, starts, by_slot = (
        torch.tensor(one, dtype=torch.int32, device=DEVICE) for one in (range(size), [0, *counts.cumsum()], lengths)
    )
    span, tiles = range(1, size), -(-counts * group // 16)
    if DEVICE.type == "cpu":  # the interpreter takes a while over each row
        span = span[:20]
    rows, keys = Rows(slots, starts, size, counts, lengths), PageTables(by_slot, slots, PAGE)
    work = list_work(rows, keys, span, int(counts.sum()), shares, splits, group, 16, 32)
    entries = [entry for entry in work.entries.tolist() if entry[2]]
    assert [entry[-1] for entry in entries] == sorted((entry[-1] for entry in entries), reverse=True)
    share = int((tiles * lengths)[span].sum()) // shares + 1
    for row in (row for row in span if counts[row]):
        own, first = [entry for entry in entries if entry[0] == row], int(starts[row])
        split_keys = own[0][-1]
        assert split_keys < max(share, lengths[row] / splits, 128) + 33
        assert (used := -(-lengths[row] // split_keys)) <= splits
        assert work.used_splits[first : first + counts[row]].tolist() == [used] * counts[row]
        assert sorted(own) == [
            [row, first, counts[row], lengths[row], 16 * tile, split, split_keys]
            for tile in range(tiles[row])
            for split in range(used)
        ]


def test_cudnn_gets_the_long_prompts_at_the_lengths_built_at_start_up(monkeypatch):
    triton_kernels()
    from octavo.worker.kernels.triton import cudnn

    monkeypatch.setattr(cudnn, "CUDNN_LENGTHS", (32, 40))
    if DEVICE.type == "cpu":
        monkeypatch.setattr(cudnn, "BACK_END", torch.nn.attention.SDPBackend.MATH)
    calls, attend, params = [], cudnn._attend, KINDS["gqa"]
    monkeypatch.setattr(
        cudnn, "_attend", lambda q, kv, scale: calls.append((q.shape, q.stride(), kv.stride())) or attend(q, kv, scale)
    )
    cudnn.build_kernels(DEVICE, torch.float16, params)
    short, long = calls
    plan = functools.partial(cudnn.CudnnPrefill, reference.KERNELS.plan_attention, params)
    # Past the decoding rows: too short, fresh, a later chunk, mostly cached, too long, and exact.
    shapes = [(1, 32), (32, 32), (9, 9), (37, 37), (25, 31), (4, 40), (41, 41), (32, 32)]
    bidirectional = dataclasses.replace(params, bidirectional_images=True)
    for other in (params, dataclasses.replace(params, window=21), KINDS["mha"], bidirectional):
        check(plan, other, torch.float16, shapes=shapes, decode_rows=2)
    check(plan, params, torch.float16, FP8, shapes=[(40, 40)], decode_rows=0)
    assert calls[2:] == [long, short, short, long]


def test_cudnn_that_fails_its_check_stops_start_up(monkeypatch):
    triton_kernels()
    from octavo.worker.kernels.triton import attention, cudnn, flash

    monkeypatch.setattr(attention, "PagedAttention", lambda *given, **_: reference.KERNELS.plan_attention(*given))
    monkeypatch.setattr(flash, "FlashPrefill", lambda _, rows, keys, paged: paged(rows, keys))
    monkeypatch.setattr(cudnn, "_attend", lambda q, *_: q)
    with pytest.raises(StartupError, match="--gpu-trial cudnn failed its check: it differs from its reference"):
        choice.checked_triton_kernels(DEVICE, torch.float16, [KINDS["mha"]], ["cudnn"])


def test_beams_read_pages_through_the_cache_indirection(plan):
    check(plan, KINDS["gqa"], beams=True)


def test_an_image_may_reach_across_blocks_and_splits_of_the_keys(plan):
    check(plan, AttentionParams(1, 1, 16, 0.25, bidirectional_images=True), shapes=[(150, 600)], decode_rows=0)


def test_cross_attention_may_have_more_queries_than_keys(plan):
    check(plan, KINDS["cross"], shapes=[(1, 9), (30, 4)], decode_rows=1)


@pytest.mark.parametrize("name", ["mha", "window"])
@pytest.mark.parametrize("short_rows", [0, 17], ids=["alone", "in a full batch"])
def test_a_long_row_is_split(plan, name, short_rows):
    check(plan, KINDS[name], shapes=[(1, 2200)] + [(1, 5)] * short_rows, decode_rows=1 + short_rows)


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("name", ["sinks", "position bias", "softcap", "odd head size"])
def test_a_cpus_threads_share_the_keys_of_a_lone_row(build, name):
    check(kernels_named(build).plan_attention, KINDS[name], shapes=[(2, 211)], decode_rows=1, beams=True)


@pytest.mark.parametrize("name", ["encoder", "window", "softcap", "images"])
def test_the_reference_takes_a_row_with_a_huge_mask_in_pieces(name, monkeypatch):
    monkeypatch.setattr(reference.attention, "_KEPT_MASK_VALUES", 1000)
    monkeypatch.setattr(reference.attention, "_PIECE_MASK_VALUES", 1000)
    check(reference.KERNELS.plan_attention, KINDS[name])


def test_the_reference_runs_a_few_operators_however_many_rows_there_are(monkeypatch):
    calls, real = [], torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        torch.nn.functional, "scaled_dot_product_attention", lambda *a, **k: calls.append(1) or real(*a, **k)
    )
    check(reference.KERNELS.plan_attention, KINDS["gqa"], shapes=[(1, 5 + row) for row in range(64)], decode_rows=64)
    assert len(calls) == 1


@pytest.mark.parametrize(("shapes", "decode_rows"), [(MIXED, 3), (MIXED[3:], 0)], ids=["mixed", "prefill only"])
def test_flash_attention_gets_the_prefills_and_the_right_keys(shapes, decode_rows):
    triton_kernels()
    from octavo.worker.kernels.triton import flash

    taken, varlen = [], flash.from_torch if DEVICE.type == "cuda" else reference_varlen

    def plan(rows, keys):
        return flash.FlashPrefill(lambda q, *rest: taken.append(len(q)) or varlen(q, *rest), rows, keys)

    check(plan, KINDS["gqa"], torch.float16, FP8, shapes=shapes, decode_rows=decode_rows)
    check(plan, KINDS["window"], torch.float16, shapes=shapes, decode_rows=decode_rows)
    check(plan, dataclasses.replace(KINDS["window"], window=83), torch.float16, shapes=shapes, decode_rows=decode_rows)
    check(plan, KINDS["images"], torch.float16, shapes=shapes, decode_rows=decode_rows)
    assert taken == [37 + 18 + 1] * 2


@pytest.mark.parametrize("package_works", [True, False])
def test_an_installed_flash_attn_is_used_only_if_it_matches_the_reference(package_works, monkeypatch, tmp_path, caplog):
    triton_kernels()
    from octavo.worker.kernels.triton import flash

    (tmp_path / "flash_attn.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(flash, "from_package", lambda *given: reference_varlen(*given) * (1 if package_works else 1.1))
    monkeypatch.setattr(flash, "from_torch", reference_varlen)
    caplog.set_level("INFO")
    choice.checked_triton_kernels(DEVICE, torch.float16, [dataclasses.replace(KINDS["gqa"], heads=2, kv_heads=1)])
    assert ("the flash-attn package for prefill" in caplog.text) == package_works
    assert ("the flash-attn package failed its check" in caplog.text) != package_works
    assert ("torch's FlashAttention for prefill" in caplog.text) != package_works
