"""A deployment's settings. Each field is a keyword of `octavo.serve`, a flag and an `OCTAVO_*` variable."""

import re
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta

from octavo.protocol import limits
from octavo.protocol.errors import StartupError, blame_field

Count = Annotated[int, Meta(ge=1, lt=2**31)]
Size = Annotated[int, Meta(ge=0, lt=2**31)]
Length = Annotated[int, Meta(ge=2, le=limits.REQUEST_TOKENS)]
Port = Annotated[int, Meta(ge=0, le=65535)]
Text = Annotated[str, Meta(min_length=1)]

_USUAL_ADAPTER_SLOTS = 8


def _help(text: str) -> Meta:
    return Meta(description=text)


class TgiRules(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Limits for TGI's routes alone, below Octavo's own."""

    max_concurrent_requests: Count | None = None
    max_best_of: Count | None = None
    max_stop_sequences: Annotated[int, Meta(ge=0, le=limits.STOP_STRINGS)] = limits.STOP_STRINGS
    max_top_n_tokens: Annotated[int, Meta(ge=0, le=limits.TOP_LOGPROBS)] = limits.TOP_LOGPROBS
    payload_limit: Annotated[int, Meta(ge=1, le=limits.BODY_BYTES)] = limits.BODY_BYTES


class MiiRules(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    # For requests that give none.
    max_length: Length | None = None
    # `GET /terminate` may close the HTTP port.
    terminate_route: bool = False


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    model: Annotated[Text, _help("A Hugging Face hub id, or a folder.")]
    name: Annotated[Text | None, _help("The deployment's name. By default, the last part of MODEL.")] = None
    host: Annotated[Text, _help("The address that HTTP listens on.")] = "127.0.0.1"
    port: Annotated[Port | None, _help("The HTTP port; 0 takes a free one.")] = None
    grpc_port: Annotated[Port | None, _help("A port for Triton's gRPC protocol; 0 takes a free one.")] = None
    served_model_name: Annotated[Text | None, _help("The model's name in requests. By default, MODEL.")] = None
    model_alias: Annotated[list[Text], _help("Another name for the model in requests. May be repeated.")] = []
    revision: Annotated[Text | None, _help("A branch, tag or commit of a hub model.")] = None
    tokenizer: Annotated[Text | None, _help("A hub id or folder to take the tokenizer from.")] = None
    chat_template: Annotated[Text | None, _help("A Jinja chat template, or a file that holds one.")] = None
    hf_overrides: Annotated[dict[str, Any], _help("A JSON object whose keys replace those of config.json.")] = {}
    random_weights: Annotated[bool, _help("Make up the weights, so that config.json is enough.")] = False
    fake_workers: Annotated[bool, _help("Run no model, and make up tokens at once. For measuring the rest.")] = False
    fake_step_ms: Annotated[float, Meta(ge=0, le=1e6), _help("How long a fake worker's step takes.")] = 0.0
    model_defaults: Annotated[bool, _help("Take sampling defaults from generation_config.json.")] = True
    device: Annotated[str, _help("auto, cpu, cuda, or one card for each rank, as in cuda:2,3.")] = "auto"
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"], _help("auto, float32, bfloat16 or float16.")
    ] = "auto"
    tensor_parallel: Annotated[int, Meta(ge=1, le=limits.RANKS), _help("How many ranks share the model.")] = 1
    max_length: Annotated[Length | None, _help("The most tokens in a prompt and its output together.")] = None
    max_prompt_tokens: Annotated[Count | None, _help("The most tokens in a prompt, if fewer than that allows.")] = None
    kv_cache_tokens: Annotated[Count | None, _help("The size of the KV cache, which otherwise sizes itself.")] = None
    memory_fraction: Annotated[float, Meta(gt=0, le=1), _help("The share of free memory that may be used.")] = 0.9
    max_sequences: Annotated[Count | None, _help("The most sequences running at once (GPU 256, CPU 64).")] = None
    step_tokens: Annotated[Count | None, _help("The most tokens computed in a step (GPU 8192, CPU 512).")] = None
    max_waiting: Annotated[Count, _help("The most requests queued; more are refused.")] = 4096
    lora: Annotated[dict[Text, Text], _help("An adapter, as NAME=PATH, with a folder or hub id. May be repeated.")] = {}
    lora_folder: Annotated[Text | None, _help("Lets HTTP clients load adapters from under it, and unload any.")] = None
    lora_slots: Annotated[Size | None, _help("The most adapters in one step. By default 8, if adapters are on.")] = None
    max_lora_rank: Annotated[int, Meta(ge=1, le=limits.ADAPTER_RANK), _help("The highest rank of an adapter.")] = 64
    lora_cache_gb: Annotated[float, Meta(gt=0, le=1e6), _help("Host memory for adapters, on each rank.")] = 4.0
    lora_store_gb: Annotated[float, Meta(gt=0, le=1e6), _help("The most that the adapters' files may total.")] = 64.0
    handshake_timeout_s: Annotated[
        float, Meta(gt=0, le=86_400), _help("How long a new process has to make contact.")
    ] = 120.0
    log_level: Annotated[Literal["debug", "info", "warning", "error"], _help("debug, info, warning or error.")] = "info"
    tgi: Annotated[TgiRules, _help("Limits for TGI's routes.")] = TgiRules()
    mii: Annotated[MiiRules, _help("Options for MII's clients.")] = MiiRules()

    def __post_init__(self) -> None:
        if self.name and (len(self.name) > limits.NAME_CHARS or not self.name.isprintable()):
            raise ValueError(f"name: must be at most {limits.NAME_CHARS} printable characters")
        if not re.fullmatch(r"auto|cpu|cuda(:\d+(,\d+)*)?", self.device):
            raise ValueError(
                f"device: must be auto, cpu, cuda or a list of cards such as cuda:2,3, not {self.device!r}"
            )
        if ":" in self.device and len(self.cards) != self.tensor_parallel:
            raise ValueError(f"device: names {len(self.cards)} cards, and tensor_parallel is {self.tensor_parallel}")
        if self.max_sequences and self.step_tokens and self.step_tokens < self.max_sequences:
            raise ValueError("step_tokens: must be at least max_sequences, so that each sequence moves in each step")
        if self.max_prompt_tokens and self.max_length and self.max_prompt_tokens > self.max_length:
            raise ValueError("max_prompt_tokens: would have no effect, since it is more than max_length")
        if self.fake_step_ms and not self.fake_workers:
            raise ValueError("fake_step_ms: would have no effect without fake_workers")
        if self.fake_workers and self.names_adapters:
            raise ValueError("fake_workers: they take no adapters")
        if self.lora_slots == 0 and (self.lora or self.lora_folder):
            raise ValueError("lora_slots: is 0, which leaves no room for lora or lora_folder")
        for name in ("max_lora_rank", "lora_cache_gb", "lora_store_gb"):
            if not self.adapter_slots and getattr(self, name) != _DEFAULTS[name]:
                raise ValueError(f"{name}: would have no effect without lora, lora_folder or lora_slots")

    @property
    def adapter_slots(self) -> int:
        """0 if adapters are off, so that they cost no memory and no start-up time."""
        # Triton's clients send adapters with their requests, and have no setting to ask for that.
        implied = self.names_adapters or (self.grpc_port is not None and not self.fake_workers)
        return _USUAL_ADAPTER_SLOTS * implied if self.lora_slots is None else self.lora_slots

    @property
    def names_adapters(self) -> bool:
        return bool(self.lora or self.lora_folder or self.lora_slots)

    @property
    def cards(self) -> list[int]:
        """The GPU of each rank."""
        listed = self.device.partition(":")[2]
        return [int(card) for card in listed.split(",")] if listed else list(range(self.tensor_parallel))

    @property
    def public_model_name(self) -> str:
        return self.served_model_name or self.model

    @property
    def model_names(self) -> set[str]:
        return {self.public_model_name, *self.model_alias}

    @property
    def has_gateway(self) -> bool:
        return self.port is not None or self.grpc_port is not None


_DEFAULTS = {field.name: field.default for field in msgspec.structs.fields(Settings)}
DESCRIPTIONS: dict[str, str] = {
    field.name: get_args(field.type)[-1].description for field in msgspec.structs.fields(Settings)
}


def parse_settings(values: dict[str, Any]) -> Settings:
    for name, value in values.items():
        try:
            msgspec.json.encode(value)  # as it will be, on its way to the actors
        except (TypeError, ValueError) as error:
            raise StartupError(f"bad setting: {name}: {error}") from None
    try:
        return msgspec.convert(values, Settings)
    except msgspec.ValidationError as error:
        fault = blame_field(error)
        meaning = f" ({DESCRIPTIONS[fault.field]})" if fault.field in DESCRIPTIONS else ""
        raise StartupError(f"bad setting: {fault}{meaning}") from None
