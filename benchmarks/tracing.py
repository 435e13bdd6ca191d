"""What tracing costs the gateway and the tokenizer for each request. The workers are fake, and the collector counts."""

import argparse
import asyncio
import os
import socket
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp
import grpc
import psutil
from aiohttp import web
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import add_TraceServiceServicer_to_server

import octavo
from octavo.protocol.config.deployments import find_deployment

BODY = {"prompt": [1] * 16, "max_tokens": 4, "temperature": 0}
AT_ONCE, SPANS_EACH = 64, 5
ONE_IN_100 = {"OTEL_TRACES_SAMPLER": "parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0.01"}


class Collector:
    spans = 0

    async def Export(self, request, _=None):
        self.spans += sum(len(scope.spans) for group in request.resource_spans for scope in group.scope_spans)
        return otlp.ExportTraceServiceResponse()

    async def post(self, request):
        await self.Export(otlp.ExportTraceServiceRequest.FromString(await request.read()))
        return web.Response()


async def send(session, count):
    """Sends requests one after another, and returns each one's time."""
    times_s = []
    for _ in range(count):
        began_s = time.perf_counter()
        async with session.post("/v1/completions", json=BODY, raise_for_status=True) as response:
            await response.read()
        times_s.append(time.perf_counter() - began_s)
    return times_s


async def measure(model, endpoint, each):
    """Returns the row's cells, and how many requests were sent."""
    settings = {"fake_workers": True, "port": 0, "log_level": "error", "otlp_traces_endpoint": endpoint}
    async with (
        await octavo.serve_async(model, **settings) as client,
        aiohttp.ClientSession(find_deployment(client.name).url) as session,
    ):
        pids = {actor["role"]: actor["pid"] for actor in (await client.status())["actors"]}
        actors = [psutil.Process(pids[role]) for role in ("gateway", "tokenizer")]
        alone_ms = 1000 * statistics.median(await send(session, 300))
        before_s = [sum(actor.cpu_times()[:2]) for actor in actors]
        await asyncio.gather(*(send(session, each) for _ in range(AT_ONCE)))
        cells = [f"{alone_ms:5.2f} ms alone"]
        for role, actor, began_s in zip(("gateway", "tokenizer"), actors, before_s, strict=True):
            cpu_us = (sum(actor.cpu_times()[:2]) - began_s) / (each * AT_ONCE) * 1e6
            cells.append(f"{role} {cpu_us:4.0f} CPU us, {actor.memory_info().rss / 1e6:3.0f} MB")
    return cells, 300 + each * AT_ONCE


async def main(requests, model):
    collector, over_grpc, app = Collector(), grpc.aio.server(), web.Application()
    add_TraceServiceServicer_to_server(collector, over_grpc)
    grpc_endpoint = f"grpc://127.0.0.1:{over_grpc.add_insecure_port('127.0.0.1:0')}"
    app.router.add_post("/v1/traces", collector.post)
    await asyncio.gather(over_grpc.start(), (over_http := web.AppRunner(app)).setup())
    await web.TCPSite(over_http, "127.0.0.1", 0).start()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for name, endpoint, variables in (
            ("off", None, {}),
            ("gRPC", grpc_endpoint, {}),
            ("HTTP", f"http://127.0.0.1:{over_http.addresses[0][1]}/v1/traces", {}),
            ("silent collector", f"grpc://127.0.0.1:{silent.getsockname()[1]}", {}),
            ("gRPC, 1% sampled", grpc_endpoint, ONE_IN_100),
        ):
            os.environ |= variables
            collector.spans = 0
            cells, sent = await measure(model, endpoint, requests // AT_ONCE)
            print(f"{name:17}", *cells, f"{collector.spans / SPANS_EACH / sent:6.1%} of spans", sep=" | ", flush=True)
    await asyncio.gather(over_grpc.stop(0), over_http.cleanup())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text('{"vocab_size": 1000}')
        asyncio.run(main(parser.parse_args().requests, folder))
