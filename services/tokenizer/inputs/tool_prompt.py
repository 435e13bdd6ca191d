"""Describes tools, calls and results in plain text, for a model whose template cannot."""

import json

from octavo.services.tokenizer.tools.definitions import Json

_TOOL_PROMPT = """You can call these tools:
{tools}
To call one, write:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
Its result will come inside <tool_response> tags."""


def as_plain_text(messages: list[Json], tools: list[Json]) -> list[Json]:
    """Writes tools, calls and results into the messages' own text, in the Hermes format."""
    plain: list[Json] = []
    follows_result = False
    for message in messages:
        parts = [message["content"]]
        for call in message.get("tool_calls", ()):
            made = {"name": call["function"].get("name"), "arguments": call["function"].get("arguments", {})}
            parts.append(f"<tool_call>\n{json.dumps(made, ensure_ascii=False)}\n</tool_call>")
        if is_result := message["role"] == "tool":
            # Many templates insist that users and the assistant take turns.
            earlier = plain.pop()["content"] if follows_result else ""
            message, parts = {"role": "user"}, [earlier, f"<tool_response>\n{message['content']}\n</tool_response>"]
        kept = {key: value for key, value in message.items() if key != "tool_calls"}
        plain.append(kept | {"content": "\n".join(filter(None, parts))})
        follows_result = is_result
    if tools:  # not as a system message of its own, which some templates refuse
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        parts = [plain[0]["content"], _TOOL_PROMPT.format(tools=listed)]
        plain[0]["content"] = "\n\n".join(parts if plain[0]["role"] == "system" else reversed(parts))
    return plain
