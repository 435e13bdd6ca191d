"""Kills and freezes workers at random under load, and checks that no request is lost, doubled or left hanging.

Every answer is compared with the same request's from an undisturbed run. The seed fixes the requests, the victims and
how many requests end between faults. The exit status is 1 if an answer differs or hangs, a page stays held, or the
control plane's memory keeps growing.

With `--tokenizers 2` or more, up to half of the faults go to a tokenizer, and no answer may differ or fail for that.
With `--gateways 2` or more, a third go to a gateway. Its own connections are cut, and those requests are sent again.

With `--neighbours` the faults go to other models behind the same port. One is flooded throughout, while any of its
processes is killed or frozen, or it is unloaded and loaded again. Another is asked for, and never loads. The first
model must then not even restart or preempt a request.

The defaults suit `--fake-workers`. For the real model, try `--requests 300 --faults 10 --tokens 24 --at-once 16`.
"""

import argparse
import asyncio
import collections
import json
import random
import signal
import sys
import time

import aiohttp
import psutil
import uvloop

import octavo

HANG_S = 300
# Past the first quarter of a run, the control plane's memory may grow by no more than this.
MOST_GROWTH_BYTES = 20e6
NEIGHBOUR, BROKEN = "neighbour", "broken"
# More clients than the neighbour can run and queue.
NEIGHBOUR_LIMITS, FLOODERS = {"max_sequences": 8, "max_waiting": 8}, 32


def make_requests(count, pick, vocab_size, most_tokens):
    """Some share a prefix, and some are abandoned by their client after a few tokens."""
    stems = [[pick.randrange(vocab_size) for _ in range(pick.randint(0, 48))] for _ in range(8)]
    for _ in range(count):
        prompt = pick.choice(stems) + [pick.randrange(vocab_size) for _ in range(pick.randint(1, 16))]
        style = pick.choice([{"temperature": 0}, {"temperature": 1}, {"temperature": 1, "n": 2}, {"num_beams": 2}])
        body = {"prompt": prompt, "max_tokens": pick.randint(1, most_tokens), "seed": pick.getrandbits(32), **style}
        body |= {"ignore_eos": True, "return_token_ids": True, "stream": pick.random() < 0.8}
        yield body, 3 if pick.random() < 0.05 and "n" not in body else None


async def ask(session, body, leave_after):
    """Each choice's tokens, and its endings."""
    tokens, endings = {}, []

    def note(reply):
        for choice in reply.get("choices") or [{"index": -1, "token_ids": [], "finish_reason": reply}]:
            tokens.setdefault(choice["index"], []).extend(choice["token_ids"])
            endings.extend(filter(None, [choice["finish_reason"]]))

    async with asyncio.timeout(HANG_S), session.post("/v1/completions", json=body) as response:
        if response.content_type == "application/json":
            note(await response.json())
        async for line in response.content:
            if line.startswith(b"data: {"):
                note(json.loads(line[6:]))
            if leave_after and len(tokens.get(0, ())) >= leave_after:
                return tokens[0][:leave_after], "left"
    return tokens, endings


class Run:
    def __init__(self, client, session, requests, at_once):
        self.client, self.session, self.requests, self.at_once = client, session, requests, at_once
        self.answers, self.resident_bytes, self.longest_s = {}, [], 0
        self.allowed = len(requests)
        # A frozen process runs for a moment as it is killed, while the status still says that it is ready.
        self.struck = set()
        self.gateway_faults = self.sent_again = 0

    async def send_all(self):
        unsent = iter(enumerate(self.requests))

        async def send():
            for number, request in unsent:
                while number >= self.allowed:
                    await asyncio.sleep(0.01)
                began_s = time.monotonic()
                self.answers[number] = await self.answer(request)
                self.longest_s = max(self.longest_s, time.monotonic() - began_s)

        await asyncio.gather(*(send() for _ in range(self.at_once)))
        return self.answers

    async def answer(self, request):
        while True:
            try:
                return await ask(self.session, *request)
            except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError) as error:
                # A new connection must never be refused, and only a gateway's end may cut one.
                if isinstance(error, aiohttp.ClientConnectorError) or not self.gateway_faults:
                    raise
                self.sent_again += 1

    async def disturb(self, faults, pick):
        """Requests are held back until a victim is there, so that every fault lands under load."""
        stride = len(self.requests) // (faults + 1)
        for fault in range(1, faults + 1):
            self.allowed = fault * stride
            while len(self.answers) < self.allowed - self.at_once or not (victims := await self.victims()):
                await asyncio.sleep(0.01)
            self.allowed += stride
            while (await self.client.status())["running"] < 2 and len(self.answers) < self.allowed - 2:
                await asyncio.sleep(0.001)
            await asyncio.sleep(pick.random() / 50)
            await self.strike(victims, pick)
            await asyncio.sleep(0.05)
            actors = own_actors(await self.client.status())
            roles = [actor["role"] for actor in actors]
            victim_roles = ["worker", *(role for role in ("tokenizer", "gateway") if roles.count(role) > 1)]
            steady = [psutil.Process(actor["pid"]) for actor in actors if actor["role"] not in victim_roles]
            self.resident_bytes.append(sum(process.memory_info().rss for process in steady))
        self.allowed = len(self.requests)

    async def victims(self):
        """Where there are several gateways or tokenizers, a fault that is for one waits until all are up."""
        actors = own_actors(await self.client.status())
        for role, period, turn in (("gateway", 3, 1), ("tokenizer", 2, 0)):
            pids = [self.ready_pid(one) for one in actors if one["role"] == role]
            if len(pids) > 1 and len(self.resident_bytes) % period == turn:
                self.gateway_faults += role == "gateway" and all(pids)
                if all(pids):  # clients take up to 0.2 s to connect to one that has just come back
                    await asyncio.sleep(0.4)
                return pids if all(pids) else []
        return await self.ready_workers()

    async def strike(self, victims, pick):
        victim = psutil.Process(victims[int(pick.random() * len(victims))])
        self.struck.add(victim.pid)
        victim.send_signal(pick.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP]))

    def ready_pid(self, actor):
        return actor["state"] == "ready" and actor["pid"] not in self.struck and running_pid(actor["pid"])

    async def ready_workers(self):
        """Those of the replicas that are whole."""
        replicas = {}
        for actor in own_actors(await self.client.status()):
            if actor["role"] == "worker":
                replicas.setdefault(actor["replica"], []).append(self.ready_pid(actor))
        return [pid for pids in replicas.values() if all(pids) for pid in pids]


class NeighbourRun(Run):
    """A run whose faults all go to other models."""

    async def disturb(self, faults, pick):
        self.statuses = collections.Counter()
        floods = [asyncio.create_task(self.flood(model)) for model in [NEIGHBOUR] * FLOODERS + [BROKEN]]
        await super().disturb(faults, pick)
        for flood in floods:
            flood.cancel()

    async def flood(self, model):
        body = {"model": model, "prompt": [1, 2, 3], "max_tokens": 64, "ignore_eos": True}
        while True:
            async with self.session.post("/v1/completions", json=body) as response:
                await response.read()
            self.statuses[f"{model} {response.status}"] += 1
            await asyncio.sleep(0 if response.ok else 0.1)

    async def victims(self):
        actors = [actor for actor in (await self.client.status())["actors"] if actor.get("model") == NEIGHBOUR]
        pids = list(map(self.ready_pid, actors))
        return pids if all(pids) else []

    async def strike(self, victims, pick):
        if pick.random() < 0.8:
            await super().strike(victims, pick)
        else:
            await self.client.unload_model(NEIGHBOUR, drain=pick.random() < 0.5)
            await self.client.load_model(NEIGHBOUR)


def own_actors(status):
    return [actor for actor in status["actors"] if actor.get("model") not in (NEIGHBOUR, BROKEN)]


def neighbours(model):
    own = {"model": model, "replicas": 1, "tensor_parallel": 1, "pipeline_parallel": 1}
    # Its processes start, and then find that it has no such tokenizer.
    return {NEIGHBOUR: own | NEIGHBOUR_LIMITS, BROKEN: own | {"lazy": True, "tokenizer": "/no/such/folder"}}


def running_pid(pid):
    try:
        return psutil.Process(pid).status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE) and pid
    except psutil.NoSuchProcess:
        return False


async def main(arguments):
    pick = random.Random(arguments.seed)
    settings = {"replicas": arguments.replicas, "tensor_parallel": arguments.tensor_parallel, "dtype": "float32"}
    settings |= {"tokenizers": arguments.tokenizers, "gateways": arguments.gateways}
    settings |= {"pipeline_parallel": arguments.pipeline_parallel}
    ranks = arguments.tensor_parallel * arguments.pipeline_parallel
    settings |= {"fake_workers": True, "fake_step_ms": 1} if arguments.fake_workers else {}
    # Faults come faster than in life, and must not be taken for a crash loop.
    settings |= {"stall_timeout_s": arguments.stall_timeout_s, "max_restarts": arguments.faults + 1}
    settings |= {"models": neighbours(arguments.model)} if arguments.neighbours else {}
    async with (
        await octavo.serve_async(arguments.model, port=0, log_level=arguments.log_level, **settings) as client,
        aiohttp.ClientSession(client.url, connector=aiohttp.TCPConnector(limit=0)) as session,
    ):
        requests = list(make_requests(arguments.requests, pick, client.vocab_size, arguments.tokens))
        expected = await (calm := Run(client, session, requests, arguments.at_once)).send_all()
        kind = NeighbourRun if arguments.neighbours else Run
        run, began_s = kind(client, session, requests, arguments.at_once), time.monotonic()
        _, answers = await asyncio.gather(run.disturb(arguments.faults, pick), run.send_all())
        async with asyncio.timeout(HANG_S):
            while len(await run.ready_workers()) < arguments.replicas * ranks:
                await asyncio.sleep(0.05)
        await asyncio.sleep(0.2)
        status = await client.status()
        status |= status["models"][0] if arguments.neighbours else {}
    failed = [
        number
        for number, (_, endings) in expected.items()
        if endings != "left" and set(map(str, endings)) != {"length"}
    ]
    wrong = [number for number in expected if answers[number] != expected[number]]
    for number in (failed + wrong)[:5]:
        print(f"request {number}: {requests[number]}\n  gave {answers[number]}\n  and not {expected[number]}")
    early_bytes, last_bytes = run.resident_bytes[len(run.resident_bytes) // 4], run.resident_bytes[-1]
    held = {key: status[key] for key in ("running", "waiting", "kv_pages_in_use")}
    report = {"requests": len(answers), "wrong": len(failed + wrong), "faults": arguments.faults}
    report["restarts"] = sum(actor.get("restarts", 0) for actor in own_actors(status) if not actor.get("rank"))
    report |= {"resumed": status["preemptions"], **held, "seconds": round(time.monotonic() - began_s)}
    if run.gateway_faults:
        report |= {"gateway_faults": run.gateway_faults, "sent_again": run.sent_again}
    if arguments.neighbours:
        report |= {"longest_request_s": [round(calm.longest_s, 2), round(run.longest_s, 2)], "others": run.statuses}
    was_harmed = arguments.neighbours and (report["restarts"] or report["resumed"])
    print(json.dumps(report | {"resident_mb": [round(early_bytes / 1e6), round(last_bytes / 1e6)]}))
    return bool(failed or wrong or was_harmed or any(held.values()) or last_bytes - early_bytes > MOST_GROWTH_BYTES)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--fake-workers", action="store_true")
    parser.add_argument("--neighbours", action="store_true")
    for flag, default in (
        *(("--requests", 10_000), ("--faults", 100), ("--seed", 0), ("--tokens", 64), ("--at-once", 64)),
        *(("--replicas", 2), ("--tensor-parallel", 1), ("--stall-timeout-s", 2.0), ("--log-level", "error")),
        *(("--tokenizers", 1), ("--gateways", 1), ("--pipeline-parallel", 1)),
    ):
        parser.add_argument(flag, type=type(default), default=default)
    sys.exit(uvloop.run(main(parser.parse_args())))
