"""`python -m support.dry_run CAPABILITY [FOLDER DTYPE LAYOUT SETTINGS]...`: the GPU path at full width, with no card.

Tensors live on torch's meta device, where reading a value raises, so any host sync fails the run. Each Triton launch
is compiled for the given card and not run.
"""

import json
import random
import re
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from octavo.protocol.config.settings import Settings
from octavo.protocol.messages.adapters import AdapterFetched
from octavo.protocol.messages.grammars import TokenBytes
from octavo.protocol.messages.sampling import TimestampRules
from octavo.protocol.transport import codec
from octavo.services.bench.variations import Variation
from octavo.worker import distributed
from octavo.worker.graphs import cuda
from octavo.worker.kernels import cards, choice
from octavo.worker.kernels.interface import AttentionParams, CacheIndirection, PageTables, Rows
from octavo.worker.kernels.triton import cudnn, wgmma
from octavo.worker.kernels.triton import kernels as triton_kernels
from octavo.worker.loader.checkpoint import RandomWeights
from octavo.worker.loader.sharding import Shard
from octavo.worker.model_runner import ModelRunner
from octavo.worker.startup import startup
from octavo.worker.startup.gpu import checks, dummy_requests, paths
from octavo.worker.startup.model_config import ModelSource
from octavo.worker.startup.vision import Vision
from octavo.worker.step_loop import StepLoop
from support.dry_run_images import serve_images
from support.engine import CLIENT, WORKER, Engine

META = torch.device("meta")
SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}


def compile_instead_of_launching(capability, is_wanted=lambda name: True):
    """Kernels that are not wanted are only listed, by all that Triton would specialise them on."""
    compiled, launch = {}, JITFunction.run
    driver = mock.Mock(get_current_target=lambda: GPUTarget("cuda", capability, 32))
    driver.get_current_device = driver.get_current_stream = lambda *_: 0
    triton.runtime.driver.set_active(driver)

    def run(self, *arguments, grid, warmup, **options):
        assert min(grid) >= 1 and max(grid[1:], default=1) <= 65535, grid
        if is_wanted(self.fn.__name__):
            kernel = launch(self, *arguments, grid=grid, warmup=True, **options)
        else:
            _, *specialization = self.device_caches[0][-1](*arguments, **options)
            kernel = SimpleNamespace(name=self.fn.__name__, hash=f"{self.fn}{specialization}", asm=None)
        compiled[kernel.hash] = kernel

    JITFunction.run, cards.capability = run, lambda _: capability
    return compiled


class RecordedTensorParallel(distributed.TensorParallel):
    """One rank of several, which lists its collectives and waits for no other."""

    def __init__(self, shard, ints):
        super().__init__(shard)
        self.collectives, self.ints, self.ints_read = [], ints, 0
        for name in ("all_reduce", "broadcast", "gather_columns"):
            setattr(self, name, partial(self._record, getattr(self, name)))

    def _record(self, method, x):
        with mock.patch.object(distributed, "distributed") as backend:
            result = method(x)
        self.collectives += [(name, given[0].shape, given[0].dtype) for name, given, _ in backend.mock_calls]
        return result

    def broadcast_ints(self, values, device):
        """Nothing comes back from the meta device, so the first rank leaves its values for the others."""
        super().broadcast_ints(values, device)
        if self.is_first_rank:
            self.ints.append(values)
        self.ints_read += 1
        return self.ints[self.ints_read - 1]

    def all_reduce_min(self, value, device):
        self.collectives.append(("least", value))
        return value


def blank_adapter(runner, digest):
    adapters = runner.executor.adapters
    adapters.cache.loras[digest] = torch.empty(64, device=META), adapters.tables.places[0]


def fetch_blank_adapter(engine, message):
    blank_adapter(engine.runner, message.digest)
    engine.scheduler.handle(WORKER, AdapterFetched(message.digest, 1))


def launch_without_early_beams(runner, step, launch=ModelRunner.launch):
    """A beam gains no token until its prefill ends, since the scheduler then looks for all its request's rows."""
    ends = vars(runner).setdefault("beam_prefill_ends", np.zeros(runner.input_batch.size, np.int32))
    for new in step.admissions:
        for seq in new.seqs:
            ends[seq.slot] = new.length(seq) * new.beams
    pending, slots = launch(runner, step), codec.unpack(step.slots)
    pending.chosen.numpy()[runner.input_batch.length_bounds[slots] < ends[slots]] = 0
    return pending


def move_to_meta(compiled, checked):
    """Every token that comes back is 1, and every beam's pick is 0. The start-up checks launch, and compare nothing."""

    def launch_only(fast, reference):
        earlier = dict(compiled)
        compiled.clear()
        fast()
        checked.update(compiled)
        compiled.update(earlier)

    for module in [module for name, module in sys.modules.items() if name.startswith("octavo.worker.")]:
        module.upload = lambda values, device: torch.tensor(values).to(device)
        module.download = lambda values: torch.full(values.shape, values.ndim < 3, dtype=values.dtype)
    startup.choose_device, cards.name = lambda *_: META, lambda _: "none"
    memory = mock.Mock(room_bytes=lambda step, **_: step() or 50 << 30, spare_bytes=lambda: 50 << 30)
    startup.MemoryProfiler = lambda *_: memory
    paths.check_triton = lambda _: mock.Mock()
    cuda.cuda_capture = lambda: lambda work: work() or work
    RandomWeights.view = lambda _, name, shape: torch.empty(shape, device=META)
    ModelRunner.launch = launch_without_early_beams
    Engine._move_adapter = fetch_blank_adapter
    choice._mismatch = launch_only
    checks.CheckedKernels = lambda fast, _: mock.Mock(kernels=fast)
    checks._check_selection, checks._are_alike = lambda *_: None, lambda *_: True
    dummy_requests.torch = mock.Mock(Generator=lambda _: torch.Generator())  # the meta device has none
    cudnn.BACK_END = torch.nn.attention.SDPBackend.MATH


def start_ranks(folder, dtype, layout, options):
    stored = json.loads(Path(folder, "config.json").read_text())
    layers = {key: 1 for key in ("num_hidden_layers", "num_layers", "num_decoder_layers") if key in stored}
    given = {"model": folder, "dtype": dtype, "random_weights": True, "hf_overrides": layers} | json.loads(options)
    settings = Settings(**Variation(adapters=2, random_layout=layout or None).settings(given))
    ranks, ints = settings.tensor_parallel, []
    every = [RecordedTensorParallel(Shard(rank, ranks), ints) for rank in range(ranks)]
    return every, [startup.start_runner(settings, one.shard.rank, Path("unused"), one) for one in every]


def follow(runner, first_rank):
    """Gives another rank the steps that the first was sent."""
    loop = StepLoop(runner, alone=False)
    for digest in first_rank.runner.executor.adapters.cache.loras:
        blank_adapter(runner, digest)
    for step in first_rank.steps:
        loop.launch(step)
        list(loop.replies(may_wait=True))


def serve_varied_requests(engine, count):
    pick, longest = random.Random(0), min(engine.capacity.max_length - 40, 9000)
    engine.scheduler.handle(CLIENT, TokenBytes([b"", b"a"] + [b""] * (engine.capacity.vocab_size - 2)))
    for _ in range(count):
        prompt = [pick.randrange(2)] * pick.choice([1, 2, 16, 17, pick.randint(1, 300), pick.randint(1, longest)])
        params = pick.choice([{}, {"temperature": 1.0, "top_p": 0.9}, {"logprobs": 5}, {"presence_penalty": 1.0}])
        search = pick.choice([{}, {}, {"beams": {}, "no_repeat_ngram_size": 3, "banned_sequences": [[1, 2]]}])
        if engine.capacity.audio_positions:
            params = params | {"timestamps": TimestampRules(*pick.choice([(0, 0, 0), (9, 2, 5)]))}
        if not search and pick.random() < 0.3:
            params = params | {"grammar": '%llguidance {"no_forcing": true}\nstart: /a{9,}/'}
        engine.submit(
            prompt,
            pick.randint(1, 30),
            seqs=pick.choice([1, 2, min(19, engine.capacity.slots)]),
            adapter=pick.choice([None, None, "a", "b", "c"]),
            **params,
            **search,
        )
        for _ in range(pick.randint(0, 2)):
            engine.turn()
    engine.finish()
    assert not (failed := [one.endings for one in engine.outcomes.values() if one.endings != [None]]), failed


def attend_with_every_option(dtype, head_dim):
    """The kernel's largest form, with wide heads in one of the types."""

    def ints(*shape):
        return torch.empty(shape, dtype=torch.int32, device=META)

    counts, bias = np.array([1, 40], np.int32), torch.empty(4, 257, device=META)
    attend = triton_kernels().plan_attention(
        Rows(ints(2), ints(3), 1, counts, counts),
        PageTables(ints(2), ints(1, 2, 8), 16, CacheIndirection(ints(2), ints(2, 128))),
    )
    queries, cache = (
        torch.empty(shape, dtype=dtype, device=META) for shape in ((41, 4, head_dim), (256, 2, 2, head_dim))
    )
    attend(queries, cache, AttentionParams(4, 2, head_dim, 1.0, False, 9, 30.0, bias, bias.new_empty(4)))


def check_overlap(kernel):
    """A kernel that may start early must wait before it writes."""
    before, waits, _ = kernel.asm["ptx"].partition("griddepcontrol.wait")
    assert bool(waits) == kernel.metadata.launch_pdl
    if waits:
        assert not re.search(r"\b(st|atom|red)\.global", before), kernel.name


def check_binary(kernel, capability):
    assert kernel.asm["cubin"]
    assert kernel.metadata.shared <= SHARED_BYTES[capability], (
        f"{kernel.name}: {kernel.metadata.shared} bytes are shared"
    )
    check_overlap(kernel)
    if "wgmma" in kernel.asm["ptx"]:
        assert not (race := wgmma.find_race(wgmma.disassemble(kernel.asm["cubin"]))), f"{kernel.name}: {race}"


def serve(compiled, checked, capability, folder, dtype, layout, options, requests=60):
    """Starts the model, serves requests, and returns its capacity and the kernels that it launched."""
    compiled.clear(), checked.clear()
    (first, *others), (started, *followers) = start_ranks(folder, dtype, layout, options)
    warm, engine = dict(compiled), Engine(*started)
    compiled.clear()
    serve_varied_requests(engine, requests)
    if engine.capacity.images:
        vision = Vision(engine.runner.executor.images.tower, ModelSource.read(folder).config)
        values = vision.working_values(engine.capacity.step_tokens, engine.capacity.max_length)
        serve_images(
            engine, json.loads(Path(folder, "config.json").read_text()), values * getattr(torch, dtype).itemsize
        )
    for own, follower in zip(others, followers, strict=True):
        follow(follower.runner, engine)
        assert own.collectives == first.collectives
        assert {one[0] for one in own.collectives} == {"all_reduce", "broadcast", "gather", "least"}
    check_kernels(compiled, warm, capability)
    # An encoder's other kinds of attention are left to the check on the loaded model.
    is_checked = engine.capacity.has_encoder or _attentions(compiled) <= _attentions(checked)
    assert is_checked, "the attention check ran other binaries than are served"
    return engine.capacity, warm


def check_kernels(served, warm, capability):
    assert not (late := [served[key].name for key in served.keys() - warm]), f"compiled while serving: {late}"
    for kernel in warm.values():
        if kernel.asm:
            check_binary(kernel, capability)


def _attentions(kernels):
    return {key for key, kernel in kernels.items() if kernel.name in ("_attend", "_attend_latent")}


def check_model(compiled, checked, capability, folder, dtype, layout, options):
    capacity, kernels = serve(compiled, checked, capability, folder, dtype, layout, options)
    assert capacity.has_encoder or _attentions(compiled) == _attentions(checked) != set()
    assert len({kernel.name for kernel in kernels.values()}) >= 17
    compiled.clear()
    attend_with_every_option(getattr(torch, dtype), 128 if dtype != "float16" else 256)
    for kernel in compiled.values():
        check_binary(kernel, capability)


def main(capability, *models):
    move_to_meta(compiled := compile_instead_of_launching(capability), checked := {})
    for start in range(0, len(models), 4):
        print(*models[start : start + 4])
        check_model(compiled, checked, capability, *models[start : start + 4])


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
