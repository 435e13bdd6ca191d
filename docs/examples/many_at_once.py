"""Requests with options of their own share the model's steps. Usage: python many_at_once.py DEPLOYMENT"""

import asyncio
import sys

import octavo


async def ask(client, prompt, **options):
    try:
        [result] = await client.generate(prompt, **options)
    except octavo.RequestError as error:
        return f"refused: {error}"
    return f"{prompt}{result.text!r}"


async def main():
    async with await octavo.connect_async(sys.argv[1]) as client:
        lines = await asyncio.gather(
            ask(client, "1, 2, 3,", max_new_tokens=6),
            ask(client, "Once upon a time", max_new_tokens=6, temperature=0.8, seed=1),
            ask(client, "More than the context holds", max_new_tokens=client.max_length),
        )
    print(*lines, sep="\n")


asyncio.run(main())
