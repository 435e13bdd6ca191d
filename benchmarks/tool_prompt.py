"""How many agent loops end cleanly with a model whose chat template has no tools, under greedy decoding.

A loop is clean if the model makes exactly the right calls, or none where none is needed, and then ends with an answer
that has the expected fact. No reply may be cut short or have markup in its content. Strings in arguments are compared
without regard to case.
"""

import argparse
import asyncio
import json
import re

import uvloop
from tool_prompt_tasks import REPORTED, TUNING, Agent, Task

import octavo

MARKUP = re.compile(r'</?tool|<\||"""|"(name|arguments)"\s*:|^\s*[\[{]')


def comparable(name: str, arguments: str) -> tuple[str, object]:
    try:
        return name, json.loads(arguments.lower())
    except ValueError:
        return name, None


async def run_loop(generate, agent: Agent, task: Task) -> tuple[str, str]:
    """Returns what went wrong, or "clean", and the last reply."""
    messages = [{"role": "system", "content": agent.system}] if agent.system else []
    messages.append({"role": "user", "content": task.question})
    awaited = [(comparable(name, json.dumps(arguments)), result) for name, arguments, result in task.calls]
    while True:
        [reply] = await generate(messages, tools=agent.tools, max_new_tokens=80)
        shown = reply.text + "".join(f" {call.name}({call.arguments})" for call in reply.tool_calls)
        if MARKUP.search(reply.text):
            return "markup", shown
        if reply.finish_reason == "length":
            return "cut short", shown
        if not reply.tool_calls:
            is_right = re.search(task.answer, reply.text, re.IGNORECASE)
            return "missing call" if awaited else "clean" if is_right else "wrong answer", shown
        calls, results = [], []
        for call in reply.tool_calls:
            made = comparable(call.name, call.arguments)
            if not (match := next((one for one in awaited if one[0] == made), None)):
                return "wrong call", shown
            awaited.remove(match)
            function = {"name": call.name, "arguments": call.arguments}
            calls.append({"id": call.id, "type": "function", "function": function})
            results.append({"role": "tool", "tool_call_id": call.id, "content": match[1]})
        messages += [{"role": "assistant", "content": reply.text or None, "tool_calls": calls}, *results]


async def measure(generate, agents: list[Agent]) -> None:
    tasks = [(agent, task) for agent in agents for task in agent.tasks]
    outcomes = await asyncio.gather(*(run_loop(generate, *one) for one in tasks))
    clean = {True: [], False: []}
    for (_, task), (verdict, reply) in zip(tasks, outcomes, strict=True):
        print(f"{verdict:13}{task.question!r} -> {reply!r}")
        clean[bool(task.calls)].append(verdict == "clean")
    for name, own in (("need a call", clean[True]), ("need none", clean[False]), ("all", clean[True] + clean[False])):
        print(f"{name:12}{sum(own):3} of {len(own)} clean")
    print(f"markup in {sum(verdict == 'markup' for verdict, _ in outcomes)}")


async def main(arguments):
    async with await octavo.serve_async(arguments.model, log_level="warning") as client:
        await measure(client.generate, TUNING if arguments.tuning else REPORTED)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--tuning", action="store_true", help="Run the tasks for tuning, and not those to report.")
    uvloop.run(main(parser.parse_args()))
