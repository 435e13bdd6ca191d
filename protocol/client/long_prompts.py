"""Shortens a prompt of token ids that is far too long, before it is sent."""

from array import array

from octavo.protocol.messages.requests import Chat


def without_middle(
    prompt: "str | list[int] | array[int] | Chat", max_length: int
) -> tuple[str | list[int] | Chat, int]:
    """Drops the middle ids that no truncation could keep, and counts them. Millions would stall both processes."""
    if not isinstance(prompt, list | array):
        return prompt, 0
    if (omitted := len(prompt) - 2 * max_length) > 0:
        return [*prompt[:max_length], *prompt[-max_length:]], omitted
    return list(prompt), 0
