"""How much of a tool loop's reusable tokens the prefix cache supplies, through each of the three APIs.

Every turn is forced to call a tool, so that a small model keeps the loop going.
"""

import argparse
import itertools
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import octavo
from support.tool_loops import LOOPS, cached_and_reusable

FILES = [f"notes-{number}.txt" for number in range(10)]
SCHEMAS = {"read_file": {"type": "object", "properties": {"path": {"enum": FILES}}, "required": ["path"]}}
TASK = f"Read each of these files in turn, and then sum them up: {', '.join(FILES)}."


def result(turn):
    return "\n".join(f"Line {line} of this file says that shelf {turn} holds {turn * line} books." for line in range(5))


def main(arguments):
    with octavo.serve(arguments.model, port=0, served_model_name="local", log_level="warning") as client:
        for name, loop in LOOPS.items():
            extra = {"cache_salt": name, "temperature": 0, "tool_choice": "required", "parallel_tool_calls": False}
            turns = list(itertools.islice(loop(client.url, "local", TASK, SCHEMAS, result, extra), arguments.turns))
            cached, reusable = cached_and_reusable(turns)
            print(f"{name:18}{cached:8,} of {reusable:,} tokens: {cached / reusable:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--turns", type=int, default=10)
    main(parser.parse_args())
