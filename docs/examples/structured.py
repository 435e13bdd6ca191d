"""A typed answer, a forced tool call, and scores. Usage: python structured.py DEPLOYMENT"""

import sys
from typing import Literal

from pydantic import BaseModel, Field

import octavo


class City(BaseModel):
    name: str = Field(max_length=20)
    continent: Literal["Africa", "America", "Asia", "Europe", "Oceania"]


def user(text):
    return [{"role": "user", "content": text}]


with octavo.connect(sys.argv[1]) as client:
    [result] = client.generate(user("Describe the capital of France in JSON."), json_schema=City)
    print(City.model_validate_json(result.text))

    parameters = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
    tool = {"name": "get_weather", "parameters": parameters | {"additionalProperties": False}}
    tools = [{"type": "function", "function": tool}]
    [result] = client.generate(user("Rain in Rome?"), tools=tools, tool_choice="required", parallel_tool_calls=False)
    print(result.tool_calls[0].name, result.tool_calls[0].arguments)

    cities = [" Lyon", " Paris", " Rome"]
    scores = client.score("The capital of France is", cities)
    print(max(zip((score.logprob for score in scores), cities, strict=True))[1].strip())
