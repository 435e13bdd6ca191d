"""Tokens/s with `--speculate`, beside a deployment with it off, in turns. Both must give the same tokens.

EOS is ignored, so the cases that are to miss ban repeated pairs of tokens, or sample. Otherwise the model would loop.
"""

import argparse
import asyncio
import statistics
import time
from pydoc_data.topics import topics

import uvloop

import octavo

PASSAGE = " ".join(topics["objects"].split()[:190])
# About 4,000 tokens.
LONG_TEXT = " ".join(topics["specialnames"].split()[:2500])
PERSON = {
    "full_name": {"type": "string", "maxLength": 24},
    "year_of_birth": {"type": "integer", "minimum": 1900, "maximum": 2020},
    "marital_status": {"enum": ["single", "married", "widowed"]},
    "has_driving_licence": {"type": "boolean"},
}
PEOPLE = {
    "type": "array",
    "items": {"type": "object", "properties": PERSON, "required": list(PERSON), "additionalProperties": False},
    "minItems": 40,
}
STORY, NO_REPEATS = "Once upon a time", {"no_repeat_ngram_size": 2, "ignore_eos": True}
# Each has its prompts, which are sent together, and their options.
CASES = {
    "copy": ([f"{PASSAGE}\n\nHere it is again:\n\n{PASSAGE[:60]}"], {"ignore_eos": True}),
    "story": ([STORY], {"temperature": 0.8, "seed": 1, "ignore_eos": True}),
    "miss": ([STORY], NO_REPEATS),
    "miss-deep": ([LONG_TEXT], NO_REPEATS),
    "miss-batch": ([f"{number}. {STORY}" for number in range(16)], NO_REPEATS | {"max_new_tokens": 64}),
    "grammar": (["Some people, as JSON:\n"], {"json_schema": PEOPLE}),
}


async def timed(client, prompts, options):
    """From the first token on, since speculation does nothing for a prompt."""
    starts_s = []

    async def follow(prompt):
        tokens = []
        async for piece in client.stream(prompt, **{"max_new_tokens": 192} | options):
            starts_s.append(time.perf_counter())
            tokens += piece.token_ids
        return tokens

    outputs = await asyncio.gather(*map(follow, prompts))
    return outputs, sum(len(tokens) - 1 for tokens in outputs) / (time.perf_counter() - starts_s[0])


async def main(arguments):
    settings = {"model_defaults": False, "log_level": "warning", "quantize": arguments.quantize}
    async with (
        await octavo.serve_async(arguments.model, speculate="off", **settings) as plain,
        await octavo.serve_async(arguments.model, speculate=arguments.speculate, **settings) as speculating,
    ):
        for name in arguments.case or CASES:
            before, rounds = await speculating.status(), []
            for _ in range(arguments.rounds):
                rounds.append([await timed(client, *CASES[name]) for client in (speculating, plain)])
            after = await speculating.status()
            drafted, accepted = (after[key] - before[key] for key in ("guessed_tokens", "accepted_tokens"))
            ratios = sorted(ours[1] / theirs[1] for ours, theirs in rounds)
            print(
                f"{name:12}{statistics.median(ours[1] for ours, _ in rounds):7.1f} tokens/s:",
                f"{statistics.median(ratios):.2f} times ({ratios[0]:.2f} to {ratios[-1]:.2f});",
                f"{accepted} of {drafted} draft tokens accepted;",
                "the same tokens" if all(ours[0] == theirs[0] for ours, theirs in rounds) else "OTHER TOKENS",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--speculate", default="auto")
    parser.add_argument("--quantize")
    parser.add_argument("--case", action="append", choices=CASES, help="may be repeated")
    parser.add_argument("--rounds", type=int, default=7)
    uvloop.run(main(parser.parse_args()))
