"""Deployments of several models with fake workers. A model's vocabulary size shows in the tokens that it makes up."""

import json

import psutil

from support.servers import Server, alive, wait_until


def save_bare(folder, vocab_size=1000, weight_bytes=0):
    """A model with no tokenizer. Its weights are a sparse file, which only counts towards its size."""
    folder.mkdir()
    (folder / "config.json").write_text(
        json.dumps({"vocab_size": vocab_size, "hidden_size": 8, "max_position_embeddings": 100_000})
    )
    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(weight_bytes)
    return str(folder)


def write_config(path, tables, **settings):
    lines = ["format = 1", *(f"{key} = {json.dumps(value)}" for key, value in settings.items())]
    for name, table in tables.items():
        lines += [f"[models.{json.dumps(name)}]", *(f"{key} = {_toml(value)}" for key, value in table.items())]
    path.write_text("\n".join(lines))
    return path


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {json.dumps(own)}" for key, own in value.items()) + "}"
    return json.dumps(value)


class SeveralModels(Server):
    def __init__(self, folder, tables, *flags, **settings):
        super().__init__("", "--port", 0, "--config", write_config(folder / "octavo.toml", tables, **settings), *flags)

    def models(self):
        return {one["name"]: one for one in self.status()["models"]}

    def states(self):
        return {name: one["state"] for name, one in self.models().items()}

    def wait_for(self, **states):
        wait_until(lambda: states.items() <= self.states().items())

    def processes(self, model):
        return [psutil.Process(one["pid"]) for one in self.status()["actors"] if one.get("model") == model]

    def ask(self, model, **body):
        """The status, and the tokens or the error's message."""
        body = {"model": model, "prompt": [1, 2], "max_tokens": 6, "temperature": 0, "return_token_ids": True} | body
        code, reply = self.call("/v1/completions", body)
        return code, reply["choices"][0]["token_ids"] if code == 200 else reply["error"]["message"]

    def stream(self, model, max_tokens):
        self.model = model
        return self.open_stream(max_tokens=max_tokens, temperature=0, prompt=[1, 2])

    def has_only_a_gateway(self):
        return len(alive(self.children())) == 1


def made_up(vocab_size, count=6, prompt=(1, 2)):
    """The tokens that a fake worker gives at temperature 0."""
    state, tokens = 1, []
    for index in range(len(prompt) + count):
        token = prompt[index] if index < len(prompt) else state % vocab_size
        tokens.append(token)
        state = (state * 48271 + token + 1) % (2**31 - 1)
    return tokens[len(prompt) :]
