"""Octavo, through HTTP, beside `llama-server` or CTranslate2: the same weights, precision and threads, in turns.

Speculation is off, since a small model that may not stop soon repeats itself. For one request, the share of the
memory's bandwidth is the weights and KV that Octavo reads in a second of decoding, over the best rate of a plain read.
"""

import argparse
import asyncio
import contextlib
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import aiohttp
import msgspec
import psutil
import torch
import transformers
import uvloop

import octavo
from octavo.protocol.host import usable_cores
from octavo.services.bench.runs import through_http
from octavo.services.bench.workloads import CPU_BEAM_WORKLOADS, CPU_WORKLOADS, Workload
from octavo.worker.doctor.rates import cpu_read_rate
from octavo.worker.kernels.choice import choose_library

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
FLAN = "google/flan-t5-small"
HYBRID_SHAPE = Path(__file__).parent / "shapes" / "qwen3.5-0.8b"
HYBRID_WORKLOADS = [
    Workload("prompt of 500", 1, (500, 500), (64, 64)),
    Workload("decode 16 at once", 16, (1, 1), (32, 32)),
]
# One request gives both `cpu-prefill` and `cpu-deep`.
DEEP, MEDIUM = (
    Workload("prompt of 4000", 1, (4000, 4000), (128, 128)),
    Workload("prompt of 512", 1, (512, 512), (64, 64)),
)
THREADS = usable_cores()


class Case(NamedTuple):
    model: str
    quantize: str | None
    # The peer's file, or None for CTranslate2.
    gguf: str | None
    workloads: list[Workload]
    # Octavo loads that file too.
    same_file: bool = False


LLAMA_CPP_CASES = {
    "small-f16": Case(SMALL, None, "f16.gguf", [*CPU_WORKLOADS, DEEP]),
    "small-int8": Case(SMALL, "int8", "q8_0.gguf", [*CPU_WORKLOADS, DEEP]),
    "small-int4": Case(SMALL, "int4", "q4_0.gguf", CPU_WORKLOADS),
    "large-int8": Case(LARGE, "int8", "large-q8_0.gguf", [MEDIUM]),
    "large-int4": Case(LARGE, "int4", "large-q4_0.gguf", [MEDIUM]),
    "large-q4_0": Case(LARGE, None, "large-q4_0.gguf", [MEDIUM], same_file=True),
    "large-q4_k_m": Case(LARGE, None, "large-q4_k_m.gguf", [MEDIUM], same_file=True),
}


def make_hybrid(folder, llama_cpp):
    """Saves a checkpoint with random weights, and converts it. Its tokenizer is one that the converter knows."""
    if not (folder / "tokenizer.json").exists():
        transformers.set_seed(0)
        config = transformers.AutoConfig.from_pretrained(HYBRID_SHAPE)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(SMALL).save_pretrained(folder)
    [converter] = llama_cpp.glob("*/vendor/llama.cpp/convert_hf_to_gguf.py")
    for kind in ("f16", "q8_0"):
        if not (converted := folder / f"{kind}.gguf").exists():
            flags = ["--no-mtp", "--outtype", kind, "--outfile", unfinished := converted.with_suffix(".part")]
            subprocess.run([sys.executable, converter, folder, *flags], check=True)
            unfinished.rename(converted)


def session_at(url):
    return aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout())


@contextlib.asynccontextmanager
async def our_server(model, quantize, cpu_kernels):
    """Gives a function that answers requests and returns the times of their first tokens, and the processes."""
    settings = {"quantize": quantize, "cpu_kernels": cpu_kernels, "model_defaults": False, "log_level": "warning"}
    async with (
        await octavo.serve_async(model, port=0, device="cpu", speculate="off", **settings) as client,
        session_at(client.url) as session,
    ):

        async def one(request):
            counts, times_s = zip(
                *[(count, time.perf_counter()) async for count in through_http(session, request)], strict=True
            )
            assert sum(counts) == request.new_tokens
            return times_s[0]

        yield lambda requests: asyncio.gather(*map(one, requests)), (await client.status())["actors"]


@contextlib.asynccontextmanager
async def llama_server(folder, weights, requests, cpu_kernels):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    context = "--parallel 1 --ctx-size 4608" if requests == 1 else f"--parallel {requests} --ctx-size 8192"
    flags = f"--port {port} --threads {THREADS} {context} --cache-ram 0 --log-disable".split()
    libraries = (folder / "avx2" if cpu_kernels == "avx2" else folder).resolve() / "bin"
    assert any(libraries.glob("libggml-cpu.*")), f"build-llama-cpp has not made {libraries}"
    environment = os.environ | {"LD_LIBRARY_PATH": str(libraries)}
    process = subprocess.Popen([folder / "bin" / "llama-server", "--model", weights, *flags], env=environment)

    async def is_ready():
        with contextlib.suppress(aiohttp.ClientError):
            async with session.get("/health") as response:
                return response.ok

    async def one(request):
        body = {"prompt": request.prompt, "n_predict": request.new_tokens, "temperature": 0, "ignore_eos": True}
        async with session.post("/completion", json=body | {"stream": True}) as response:
            lines = [(line, time.perf_counter()) async for line in response.content if line.startswith(b"data: ")]
        assert msgspec.json.decode(lines[-1][0][6:])["tokens_predicted"] == request.new_tokens, lines[-1]
        return lines[0][1]

    try:
        async with session_at(f"http://127.0.0.1:{port}") as session:
            while not await is_ready():
                assert process.poll() is None, "llama-server has exited"
                await asyncio.sleep(0.1)
            yield lambda requests: asyncio.gather(*map(one, requests)), [{"pid": process.pid}]
    finally:
        process.kill()
        process.wait()


@contextlib.asynccontextmanager
async def translator(quantize):
    """It is called in this process, so it pays for no HTTP."""
    import ctranslate2

    tokenizer, compute_type = transformers.AutoTokenizer.from_pretrained(FLAN), quantize or "float32"
    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(FLAN).convert(folder, quantization=compute_type, force=True)
        model = ctranslate2.Translator(folder, compute_type=compute_type, intra_threads=THREADS)

    async def translate(requests):
        sources, length = [tokenizer.convert_ids_to_tokens(one.prompt) for one in requests], requests[0].new_tokens
        lengths = {"min_decoding_length": length, "max_decoding_length": length}
        results = model.translate_batch(sources, beam_size=requests[0].beams, **lengths)
        assert {len(result.hypotheses[0]) for result in results} == {length}

    yield translate, []


async def tokens_per_s(run, workload, seed):
    """Over the whole time and, for one streamed request, before and after its first token."""
    requests, began_s = workload.requests(seed), time.perf_counter()
    firsts_s, ended_s = await run(requests), time.perf_counter()
    rates = {"whole": workload.counted_tokens(requests) / (ended_s - began_s)}
    if firsts_s and len(requests) == 1:
        rates["prefill"] = len(requests[0].prompt) / (firsts_s[0] - began_s)
        rates["decode"] = (requests[0].new_tokens - 1) / (ended_s - firsts_s[0])
    return rates


def step_bytes(case, workload, actors):
    """What one step of decoding reads, halfway through the answer."""
    config, request = transformers.AutoConfig.from_pretrained(case.model), workload.requests(0)[0]
    layers = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    values = 2 * layers.count("full_attention") * config.num_key_value_heads * config.head_dim
    kv_bytes = values * (len(request.prompt) + request.new_tokens / 2) * (2 if case.quantize or case.same_file else 4)
    return kv_bytes + sum(actor.get("weight_bytes", 0) for actor in actors)


async def compare(name, case, workload, ours, theirs, rounds):
    results, read_rates = [], []
    for seed in range(rounds):
        results.append([await tokens_per_s(run, workload, seed) for run, _ in (ours, theirs)])
        read_rates.append(cpu_read_rate(choose_library(torch.device("cpu"), "auto"), THREADS))
    sizes_gb = [
        sum(psutil.Process(one["pid"]).memory_info().rss for one in actors) / 1e9 for _, actors in (ours, theirs)
    ]
    print(f"{name}, {workload.name}:", " against ".join(f"{size_gb:.2f} GB" for size_gb in sizes_gb if size_gb))
    for part in results[0][1]:
        pairs = [(a[part], b[part]) for a, b in results]
        (own, peers), ratios = map(statistics.median, zip(*pairs, strict=True)), sorted(a / b for a, b in pairs)
        line = f"  {part:8}{own:7.1f} against {peers:6.1f} tokens/s: "
        line += f"{statistics.median(ratios):.2f} times ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        if part == "decode":
            bandwidth = statistics.median(read_rates)
            line += f", {own * step_bytes(case, workload, ours[1]) / bandwidth:.0%} of {bandwidth / 1e9:.1f} GB/s"
        print(line, flush=True)


async def main(arguments):
    cases = {name: LLAMA_CPP_CASES[name] for name in arguments.case or LLAMA_CPP_CASES}
    if hybrid := arguments.hybrid:
        make_hybrid(hybrid, arguments.llama_cpp)
        kinds = {"f16": None, "q8_0": "int8"}
        cases = {kind: Case(str(hybrid), own, f"{kind}.gguf", HYBRID_WORKLOADS) for kind, own in kinds.items()}
    elif arguments.ctranslate2:
        cases = {kind or "float32": Case(FLAN, kind, None, CPU_BEAM_WORKLOADS) for kind in (None, "int8")}
    for name, case in cases.items():
        weights = case.gguf and (hybrid or arguments.llama_cpp) / case.gguf
        async with our_server(
            str(weights) if case.same_file else case.model, case.quantize, arguments.cpu_kernels
        ) as ours:
            for workload in [one for one in case.workloads if arguments.workload in (None, one.name)]:
                peer = (
                    llama_server(arguments.llama_cpp, weights, len(workload.requests(0)), arguments.cpu_kernels)
                    if weights
                    else translator(case.quantize)
                )
                async with peer as theirs:
                    await compare(name, case, workload, ours, theirs, arguments.rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    peers = parser.add_mutually_exclusive_group(required=True)
    peers.add_argument("--llama-cpp", type=Path, metavar="DIR", help="from benchmarks/build-llama-cpp")
    peers.add_argument("--ctranslate2", action="store_true", help="needs `pip install ctranslate2`")
    parser.add_argument(
        "--hybrid", type=Path, metavar="DIR", help="with --llama-cpp: a random 0.8B Qwen3.5, which is kept in DIR"
    )
    parser.add_argument("--case", action="append", choices=LLAMA_CPP_CASES, help="with --llama-cpp: only these")
    parser.add_argument("--workload", help="only the one of this name, such as cpu-single")
    parser.add_argument("--cpu-kernels", default="auto", help="with avx2, llama-server has only AVX2 too")
    parser.add_argument("--rounds", type=int, default=5)
    if (given := parser.parse_args()).hybrid and not given.llama_cpp:
        parser.error("--hybrid needs --llama-cpp")
    uvloop.run(main(given))
