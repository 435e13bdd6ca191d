"""Streamed tokens/s of each dialect against fake workers, beside the first one's in the same run.

HTTP clients read bytes and parse nothing, since they share the cores with the server. Tokens are counted by the
server, and each stream is checked for a proper ending.
"""

import argparse
import asyncio
import re
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import grpc
import psutil
import uvloop
from tritonclient.grpc import service_pb2

import octavo
from octavo import mii


async def over_http(session, path, body, ending):
    tail = b""
    async with session.post(path, json=body) as response:
        async for piece in response.content.iter_any():
            tail = (tail + piece)[-30_000:] if len(piece) < 200 else piece
    assert response.status == 200 and ending in tail and not re.search(rb'{"error"|"error":{', tail), tail[-300:]


async def over_grpc(channel, prompt, tokens):
    request = service_pb2.ModelInferRequest(model_name="ensemble")
    for name, datatype, contents in (
        ("text_input", "BYTES", {"bytes_contents": [prompt.encode()]}),
        ("max_tokens", "INT32", {"int_contents": [tokens]}),
        ("stream", "BOOL", {"bool_contents": [True]}),
    ):
        request.inputs.add(name=name, datatype=datatype, shape=[1, 1], contents=contents)
    call = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
    frames = [frame async for frame in call(iter([request.SerializeToString()]))]
    last = service_pb2.ModelStreamInferResponse.FromString(frames[-1])
    assert not last.error_message and last.infer_response.parameters["triton_final_response"].bool_param


async def generated_tokens(session):
    async with session.get("/metrics") as response:
        return float(re.search(r"^vllm:generation_tokens_total\S* (\S+)", await response.text(), re.MULTILINE)[1])


async def main(arguments):
    tokens, loop = arguments.tokens, asyncio.get_running_loop()
    async with (
        await octavo.serve_async(
            arguments.model, fake_workers=True, port=0, grpc_port=0, log_level="warning"
        ) as client,
        aiohttp.ClientSession(client.url, connector=aiohttp.TCPConnector(limit=0)) as session,
        grpc.aio.insecure_channel(client.grpc_address) as channel,
    ):
        deepspeed, threads = mii.client(client.name), ThreadPoolExecutor(arguments.streams)

        def chat(path, key, ending):
            body = {"max_tokens": tokens, "stream": True}
            return lambda text: over_http(session, path, body | {key: [{"role": "user", "content": text}]}, ending)

        senders = {
            "OpenAI": lambda prompt: over_http(
                session, "/v1/completions", {"prompt": prompt, "max_tokens": tokens, "stream": True}, b"[DONE]"
            ),
            "Chat": chat("/v1/chat/completions", "messages", b"[DONE]"),
            "Responses": chat("/v1/responses", "input", b"}}\n\n"),
            "Messages": chat("/v1/messages", "messages", b"message_stop"),
            "TGI": lambda prompt: over_http(
                session, "/generate_stream", {"inputs": prompt, "parameters": {"max_new_tokens": tokens}}, b"}\n\n"
            ),
            "Triton, HTTP": lambda prompt: over_http(
                session,
                "/v2/models/ensemble/generate_stream",
                {"text_input": prompt, "max_tokens": tokens, "stream": True},
                b"}\n\n",
            ),
            "Triton, gRPC": lambda prompt: over_grpc(channel, prompt, tokens),
            "MII": lambda prompt: loop.run_in_executor(threads, lambda: deepspeed(prompt, len, max_new_tokens=tokens)),
        }
        senders = {name: senders[name] for name in arguments.dialects or senders}
        actors = (await (await session.get("/status")).json())["actors"]
        gateway = psutil.Process(next(one["pid"] for one in actors if one["role"] == "gateway"))
        rates, costs_us = {name: [] for name in senders}, {name: [] for name in senders}
        for repeat in range(arguments.repeats):
            for name, send in senders.items():
                before, began_s = await generated_tokens(session), time.perf_counter()
                used_s = sum(gateway.cpu_times())
                await asyncio.gather(*(send(f"{name} {repeat} {number}") for number in range(arguments.streams)))
                wall_s = time.perf_counter() - began_s
                count = await generated_tokens(session) - before
                rates[name].append(count / wall_s)
                costs_us[name].append((sum(gateway.cpu_times()) - used_s) / count * 1e6)
    for name, own in rates.items():
        share = statistics.median(own) / statistics.median(next(iter(rates.values())))
        spread, cost = f"({min(own):,.0f} to {max(own):,.0f})", f"{statistics.median(costs_us[name]):.1f} µs a token"
        print(f"{name:14}{statistics.median(own):10,.0f} tokens/s {share:6.0%}   {spread}   gateway: {cost}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dialects", nargs="*", help="such as: Chat Responses Messages. By default, all")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=5)
    uvloop.run(main(parser.parse_args()))
