"""`python -m support.dry_run CAPABILITY [FOLDER DTYPE LAYOUT SETTINGS]...`: the GPU path at full width, with no card.

Tensors live on torch's meta device, where reading a value raises, so any host sync fails the run. No Triton launch is
run, and one of each kind is compiled for the given card.
"""

import json
import random
import re
import sys
from collections import defaultdict
from functools import partial
from itertools import product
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
from octavo.worker.kernels.interface import AttentionParams, CacheIndirection, Experts, PageTables, Rows
from octavo.worker.kernels.triton import cudnn, wgmma
from octavo.worker.kernels.triton import kernels as triton_kernels
from octavo.worker.loader.checkpoint import RandomWeights
from octavo.worker.loader.sharding import Shard
from octavo.worker.model_runner import ModelRunner
from octavo.worker.pipeline.startup import choose_phases
from octavo.worker.quantization.ggml import BLOCK_TYPES
from octavo.worker.quantization.random_codes import random_packed
from octavo.worker.startup import startup
from octavo.worker.startup.gpu import checks, dummy_requests, paths
from octavo.worker.startup.model_config import ModelSource
from octavo.worker.startup.vision import Vision
from octavo.worker.step_loop import StepLoop
from support.dry_run_images import serve_images
from support.dry_run_offload import pin_for_meta, serve_offloaded
from support.engine import CLIENT, WORKER, Engine
from support.launch_kinds import differs_on, first_of_each_kind

META = torch.device("meta")
SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}
_PYTHON_META_KERNELS = torch.library.Library("aten", "IMPL", "Meta")
_CHECKED_BINARIES = set()


def compile_instead_of_launching(capability, is_wanted):
    """Lists each launch by all that Triton specialises it on, and compiles those that are wanted."""
    compiled, known, launch = {}, {}, JITFunction.run
    driver = mock.Mock(get_current_target=lambda: GPUTarget("cuda", capability, 32))
    driver.get_current_device = driver.get_current_stream = lambda *_: 0
    triton.runtime.driver.set_active(driver)

    def run(self, *arguments, grid, warmup, **options):
        assert min(grid) >= 1 and max(grid[1:], default=1) <= 65535, grid
        _, specialization, settings = self.device_caches[0][-1](*arguments, **options)
        key = f"{self.fn}{specialization}{settings}"
        if not (key in known and known[key].asm):
            known[key] = SimpleNamespace(name=self.fn.__name__, asm=None)
            if is_wanted(self, dict(zip(self.arg_names, specialization, strict=True)), settings):
                known[key] = launch(self, *arguments, grid=grid, warmup=True, **options)
        compiled[key] = known[key]

    JITFunction.run, cards.capability = run, lambda _: capability
    return compiled


class RecordedTensorParallel(distributed.TensorParallel):
    """One rank of several, which lists its collectives and waits for no other."""

    def __init__(self, shard, ints):
        super().__init__(shard)
        self._listen(ints)

    def _listen(self, ints):
        self.collectives, self.ints, self.ints_read = [], ints, 0
        names = ("all_reduce", "broadcast", "gather")
        self._backend = SimpleNamespace(**{name: partial(self._note, name) for name in names})
        for name in ("all_reduce", "broadcast", "gather_columns"):
            setattr(self, name, partial(self._record, getattr(self, name)))

    def _record(self, method, x):
        with mock.patch.object(distributed, "distributed", self._backend):
            return method(x)

    def _note(self, name, x, *_, **__):
        self.collectives.append((name, x.shape, x.dtype))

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


class RecordedStageRanks(RecordedTensorParallel, distributed.StageRanks):
    """Also lists its transfers, by the other rank. Stages that have yet to start are taken to be like this one."""

    def __init__(self, shard, stage, stages, gathered):
        distributed.StageRanks.__init__(self, shard, stage, stages, META, None)
        self._listen([])
        self.sent, self.received, self._gathered = defaultdict(list), defaultdict(list), gathered
        self._onward = defaultdict(int)
        self._backend.isend, self._backend.irecv = (partial(self._transfer, own) for own in (self.sent, self.received))
        for name in ("send_on", "receive_into", "send_back", "await_tokens"):
            setattr(self, name, partial(self._record, getattr(self, name)))

    def _transfer(self, listed, x, peer, _):
        assert x.is_contiguous() and x.is_meta
        listed[peer].append((x.shape, x.dtype))
        return SimpleNamespace(wait=lambda: None)

    def gather(self, value, kind):
        self._gathers += 1
        (values := self._gathered[self._gathers, self.shard.rank]).append(value)
        return values + [value] * (self.stages - len(values))


def check_exchanges(every):
    """A stage's ranks must run the same collectives, and each tensor that is sent must be the next to be received."""
    for rank, own in enumerate(every):
        assert own.collectives == every[rank - own.shard.rank].collectives
        assert own.collectives.count(("least", 0)) == every[0].collectives.count(("least", 0))
        if isinstance(own, RecordedStageRanks):
            assert own.sent and own.sent == {
                peer: other.received[rank] for peer, other in enumerate(every) if rank in other.received
            }
    if every[-1].shard.ranks > 1:
        assert {one[0] for one in every[-1].collectives} == {"all_reduce", "broadcast", "gather", "least"}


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
    if runner.samples:
        pending.chosen.numpy()[runner.input_batch.length_bounds[slots] < ends[slots]] = 0
    return pending


def use_native_meta_kernels():
    """torch overrides its C++ kernels for the meta device with Python ones, which take most of a dry run's time."""
    overrides = torch._meta_registrations._meta_lib_dont_use_me_use_register_meta
    names = [key.split("/")[1] for key in overrides._op_impls]
    overrides._destroy()
    for name in names:
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        # The C++ kernel of `index_add_` refuses an empty index, which a card takes.
        if packet == "index_add_" or not torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "Meta"):
            _PYTHON_META_KERNELS.impl(operator, operator.py_kernels[torch._C.DispatchKey.Meta])


def move_to_meta(compiled, checked):
    """Every token that comes back is 1, and every beam's pick is 0. The start-up checks launch, and compare nothing."""

    def launch_only(fast, reference):
        earlier = dict(compiled)
        compiled.clear()
        fast()
        checked.update(compiled)
        compiled.update(earlier)

    use_native_meta_kernels()
    pin_for_meta()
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
    if (stages := settings.pipeline_parallel) > 1:
        gathered = defaultdict(list)
        every = [RecordedStageRanks(one.shard, stage, stages, gathered) for stage in range(stages) for one in every]
    start = partial(startup.start_runner, settings, phases=choose_phases(settings, None))
    return every, [start(rank, Path("unused"), one) for rank, one in enumerate(every)]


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


def multiply_in_ggml_types(capability):
    """Each type's kernel on Hopper, where it may have a race. The largest tiles where shared memory is least."""

    def blank(*shape, dtype=torch.uint8):
        return torch.empty(shape, dtype=dtype, device=META)

    kernels, types = triton_kernels(), [name.lower() for name in BLOCK_TYPES]
    steps = {90: product(types, [1]), 80: product(["q8_0"], [64, 512]), 100: [("iq4_xs", 512)]}
    for kind, tokens in steps.get(capability, ()):
        packed, x = random_packed(kind, 4096, 4096, 32, blank), blank(tokens, 4096, dtype=torch.bfloat16)
        kernels.multiply_packed(x, packed, None)
        if kind in ("q8_0", "q6_k"):
            kernels.embed_packed(packed, blank(tokens, dtype=torch.int32), x.dtype, None)
            kernels.mix_experts(x, blank(tokens, 2, dtype=torch.float32), Experts(1, packed, packed, "silu", False))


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
    if re.search(r"wgmma\.mma_async[^;]*},\s*{", kernel.asm["ptx"]):  # only an operand in registers can be overwritten
        assert not (race := wgmma.find_race(wgmma.disassemble(kernel.asm["cubin"]))), f"{kernel.name}: {race}"


def check_binaries(kernels, capability):
    for key, kernel in kernels.items():
        if kernel.asm and key not in _CHECKED_BINARIES:
            check_binary(kernel, capability)
            _CHECKED_BINARIES.add(key)


def serve(compiled, checked, capability, folder, dtype, layout, options, requests=60):
    """Starts the model, serves requests, and returns its capacity and the kernels that it launched."""
    compiled.clear(), checked.clear()
    every, followers = start_ranks(folder, dtype, layout, options)
    started = followers.pop(-every[0].shard.ranks)  # the rank that samples
    warm, engine = dict(compiled), Engine(*started)
    compiled.clear()
    serve_varied_requests(engine, requests)
    if engine.capacity.offload:
        serve_offloaded(engine)
    if engine.capacity.images:
        vision = Vision(engine.runner.executor.images.tower, ModelSource.read(folder).config)
        values = vision.fit(1 << 40, engine.capacity.step_tokens, engine.capacity.max_length)
        serve_images(
            engine, json.loads(Path(folder, "config.json").read_text()), values * getattr(torch, dtype).itemsize
        )
    for follower in followers:
        follow(follower.runner, engine)
    check_exchanges(every)
    check_kernels(compiled, warm, capability)
    # An encoder's other kinds of attention are left to the check on the loaded model.
    is_checked = engine.capacity.has_encoder or _attentions(compiled) <= _attentions(checked)
    assert is_checked, "the attention check ran other binaries than are served"
    return engine.capacity, warm


def check_kernels(served, warm, capability):
    assert not (late := [served[key].name for key in served.keys() - warm]), f"compiled while serving: {late}"
    check_binaries(warm, capability)


def _attentions(kernels):
    return {key for key, kernel in kernels.items() if kernel.name in ("_attend", "_attend_latent")}


def check_model(compiled, checked, capability, folder, dtype, layout, options):
    capacity, kernels = serve(compiled, checked, capability, folder, dtype, layout, options)
    assert capacity.has_encoder or _attentions(compiled) == _attentions(checked) != set()
    assert len({kernel.name for kernel in kernels.values()}) >= 17
    compiled.clear()
    attend_with_every_option(getattr(torch, dtype), 128 if dtype != "float16" else 256)
    check_binaries(compiled, capability)


def main(capability, *models):
    SHARED_BYTES[80] = SHARED_BYTES[86]  # the two run the same code, so one run serves for both
    compiled = compile_instead_of_launching(capability, first_of_each_kind(differs_on(capability)))
    move_to_meta(compiled, checked := {})
    multiply_in_ggml_types(capability)
    check_binaries(compiled, capability)
    for start in range(0, len(models), 4):
        print(*models[start : start + 4])
        check_model(compiled, checked, capability, *models[start : start + 4])


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
