"""MII's constants."""

from enum import StrEnum


class GenerationFinishReason(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    NONE = "none"
