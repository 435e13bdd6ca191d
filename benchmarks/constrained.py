"""Tokens/s of requests under JSON schemas, beside the same requests unconstrained, through HTTP in one run.

Every request has a schema of its own, so compiling is timed too. Each asks for a list too long to finish, so both
kinds generate the same number of tokens. Decoding is greedy, which leaves the masks the largest share of a step.
"""

import argparse
import asyncio
import itertools
import statistics
import time

import aiohttp
import uvloop

import octavo

FIELDS = {
    "name": {"type": "string"},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "email": {"type": "string", "format": "email"},
    "role": {"enum": ["author", "editor", "reader"]},
    "biography": {"type": "string", "maxLength": 200},
    "active": {"type": "boolean"},
    "born": {"type": "string", "format": "date"},
    "scores": {"type": "array", "items": {"type": "number"}, "maxItems": 5},
}


def schema(number: int, tokens: int) -> dict:
    names = list(itertools.permutations(FIELDS, 4))[number * 53 % 1680]
    person = {"type": "object", "properties": {name: FIELDS[name] for name in names}, "required": names}
    return {"type": "array", "items": person | {"additionalProperties": False}, "minItems": tokens}


async def generate(session, number: int, tokens: int, constrained: bool) -> int:
    body = {"prompt": f"{number}. Some people, as JSON:\n", "max_tokens": tokens, "temperature": 0}
    body |= {"structured_outputs": {"json": schema(number, tokens)}} if constrained else {"ignore_eos": True}
    async with session.post("/v1/completions", json=body) as response:
        reply = await response.json()
    assert response.status == 200 and reply["usage"]["completion_tokens"] == tokens, reply
    return tokens


async def main(arguments):
    rates, numbers = {False: [], True: []}, itertools.count(1000)
    async with (
        await octavo.serve_async(arguments.model, port=0, log_level="warning", speculate="off") as client,
        aiohttp.ClientSession(client.url) as session,
    ):
        await generate(session, 0, 4, True)  # the first grammar starts the compiler and indexes the vocabulary
        for repeat in range(arguments.repeats):
            for constrained in (False, True) if repeat % 2 else (True, False):
                began_s = time.perf_counter()
                own = [
                    generate(session, next(numbers), arguments.tokens, constrained) for _ in range(arguments.requests)
                ]
                rates[constrained].append(sum(await asyncio.gather(*own)) / (time.perf_counter() - began_s))
    for name, own in (("unconstrained", rates[False]), ("constrained", rates[True])):
        share = statistics.median(own) / statistics.median(rates[False])
        print(f"{name:14}{statistics.median(own):8,.1f} tokens/s {share:6.1%}   ({min(own):,.1f} to {max(own):,.1f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=5)
    uvloop.run(main(parser.parse_args()))
