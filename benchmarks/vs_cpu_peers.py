"""Octavo, through HTTP, beside `llama-server` or CTranslate2: the same weights, precision and threads, in turns."""

import argparse
import asyncio
import contextlib
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import msgspec
import psutil
import uvloop

import octavo
from octavo.protocol.host import usable_cores
from octavo.services.bench.runs import through_http
from octavo.services.bench.workloads import CPU_BEAM_WORKLOADS, CPU_WORKLOADS, Workload

SMOL, FLAN = "HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"
HYBRID_SHAPE = Path(__file__).parent / "shapes" / "qwen3.5-0.8b"
HYBRID_WORKLOADS = [
    Workload("prefill 500", 1, (500, 500), (1, 1)),
    Workload("decode", 1, (1, 1), (64, 64)),
    Workload("decode 16 at once", 16, (1, 1), (32, 32)),
]
THREADS = usable_cores()


def make_hybrid(folder, llama_cpp):
    """Saves a checkpoint with random weights, and converts it. Its tokenizer is one that the converter knows."""
    if not (folder / "tokenizer.json").exists():
        import transformers

        transformers.set_seed(0)
        config = transformers.AutoConfig.from_pretrained(HYBRID_SHAPE)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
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
    settings = {"quantize": quantize, "cpu_kernels": cpu_kernels, "model_defaults": False, "log_level": "warning"}
    async with (
        await octavo.serve_async(model, port=0, device="cpu", **settings) as client,
        session_at(client.url) as session,
    ):

        async def one(request):
            assert sum([tokens async for tokens in through_http(session, request)]) == request.new_tokens

        pids = [actor["pid"] for actor in (await client.status())["actors"]]
        yield lambda requests: asyncio.gather(*map(one, requests)), pids


@contextlib.asynccontextmanager
async def llama_server(folder, models, quantize):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    weights = models / ("q8_0.gguf" if quantize else "f16.gguf")
    flags = f"--port {port} --threads {THREADS} --parallel 16 --ctx-size 8192 --cache-ram 0 --log-disable".split()
    process = subprocess.Popen([folder / "bin" / "llama-server", "--model", weights, *flags])

    async def is_ready():
        with contextlib.suppress(aiohttp.ClientError):
            async with session.get("/health") as response:
                return response.ok

    async def one(request):
        body = {"prompt": request.prompt, "n_predict": request.new_tokens, "temperature": 0, "ignore_eos": True}
        async with session.post("/completion", json=body | {"stream": True}) as response:
            events = [msgspec.json.decode(line[6:]) async for line in response.content if line.startswith(b"data: ")]
        assert events[-1]["tokens_predicted"] == request.new_tokens, events[-1]

    try:
        async with session_at(f"http://127.0.0.1:{port}") as session:
            while not await is_ready():
                assert process.poll() is None, "llama-server has exited"
                await asyncio.sleep(0.1)
            yield lambda requests: asyncio.gather(*map(one, requests)), [process.pid]
    finally:
        process.kill()
        process.wait()


@contextlib.asynccontextmanager
async def translator(quantize):
    """It is called in this process, so it pays for no HTTP."""
    import ctranslate2
    import transformers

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
    requests, began_s = workload.requests(seed), time.perf_counter()
    await run(requests)
    return workload.counted_tokens(requests) / (time.perf_counter() - began_s)


async def main(arguments):
    model, workloads = (SMOL, CPU_WORKLOADS) if arguments.llama_cpp else (FLAN, CPU_BEAM_WORKLOADS)
    if arguments.hybrid:
        make_hybrid(arguments.hybrid, arguments.llama_cpp)
        model, workloads = str(arguments.hybrid), HYBRID_WORKLOADS
    for quantize in (None, "int8"):
        ggufs = arguments.hybrid or arguments.llama_cpp
        peer = llama_server(arguments.llama_cpp, ggufs, quantize) if arguments.llama_cpp else translator(quantize)
        async with our_server(model, quantize, arguments.cpu_kernels) as ours, peer as theirs:
            for workload in workloads:
                rounds = [
                    [await tokens_per_s(run, workload, seed) for run, _ in (ours, theirs)]
                    for seed in range(arguments.rounds)
                ]
                rates, ratios = map(statistics.median, zip(*rounds, strict=True)), sorted(a / b for a, b in rounds)
                sizes_gb = [
                    sum(psutil.Process(pid).memory_info().rss for pid in pids) / 1e9 for _, pids in (ours, theirs)
                ]
                print(
                    f"{quantize or 'default':8}{workload.name:18}",
                    f"{next(rates):6.1f} against {next(rates):5.1f} tokens/s:",
                    f"{statistics.median(ratios):.2f} times ({ratios[0]:.2f} to {ratios[-1]:.2f});",
                    " against ".join(f"{size_gb:.2f} GB" for size_gb in sizes_gb if size_gb),
                    flush=True,
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    peers = parser.add_mutually_exclusive_group(required=True)
    peers.add_argument("--llama-cpp", type=Path, metavar="DIR", help="from benchmarks/build-llama-cpp")
    peers.add_argument("--ctranslate2", action="store_true", help="needs `pip install ctranslate2`")
    parser.add_argument(
        "--hybrid", type=Path, metavar="DIR", help="with --llama-cpp: a random 0.8B Qwen3.5, which is kept in DIR"
    )
    parser.add_argument("--cpu-kernels", default="auto")
    parser.add_argument("--rounds", type=int, default=5)
    if (given := parser.parse_args()).hybrid and not given.llama_cpp:
        parser.error("--hybrid needs --llama-cpp")
    uvloop.run(main(given))
