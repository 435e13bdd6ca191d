"""A deployment's settings. Each field is a keyword of `octavo.serve`, a flag and an `OCTAVO_*` variable."""

import re
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta

from octavo.protocol import limits
from octavo.protocol.config.aliases import likely_setting
from octavo.protocol.config.otlp import split_endpoint
from octavo.protocol.conversion import convert
from octavo.protocol.errors import StartupError, blame_field

Count = Annotated[int, Meta(ge=1, lt=2**31)]
Size = Annotated[int, Meta(ge=0, lt=2**31)]
Length = Annotated[int, Meta(ge=2, le=limits.REQUEST_TOKENS)]
Port = Annotated[int, Meta(ge=0, le=65535)]
Text = Annotated[str, Meta(min_length=1)]
Seconds = Annotated[float, Meta(gt=0, le=1e7)]
Part = Literal["gateway", "tokenizer", "scheduler", "replica"]
ModelImpl = Literal["auto", "transformers"]
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Trial = Literal["matmuls", "overlap", "cudnn", "step-graphs"]

_DEFAULT_ADAPTER_SLOTS = 8
_HOST = r"(?:[\w.-]+|\[[0-9a-fA-F:]+\])"


def _topic(heading: str) -> Callable[[str], Meta]:
    """Makes the function that describes a setting, and lists it under this heading of `--help`."""
    return lambda description: Meta(title=heading, description=description)


_common = _topic("Common settings")
_model = _topic("Model and generation")
_device = _topic("Devices and kernels")
_batch = _topic("Batching and queueing")
_front = _topic("Scaling the front end")
_offload = _topic("KV offloading")
_http = _topic("HTTP, gRPC and access")
_lora = _topic("LoRA adapters")
_run = _topic("Logs, stopping and recovery")
_models = _topic("Several models")
_hosts = _topic("Several hosts")
_bench = _topic("Benchmarking")


class TgiSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Limits for TGI's routes alone, below Octavo's own."""

    max_concurrent_requests: Count | None = None
    max_best_of: Count | None = None
    max_stop_sequences: Annotated[int, Meta(ge=0, le=limits.STOP_STRINGS)] = limits.STOP_STRINGS
    max_top_n_tokens: Annotated[int, Meta(ge=0, le=limits.TOP_LOGPROBS)] = limits.TOP_LOGPROBS
    payload_limit: Annotated[int, Meta(ge=1, le=limits.BODY_BYTES)] = limits.BODY_BYTES


class MiiSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    # The `max_length` of requests that give none.
    max_length: Length | None = None
    # Whether `GET /terminate` may close the HTTP port.
    terminate_route: bool = False
    # If the HTTP port is in use, a free one is taken.
    any_port: bool = False


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    model: Annotated[Text, _common("A Hugging Face hub id, a folder, a GGUF file, or REPOSITORY:QUANTISATION.")]
    host: Annotated[Text, _common("The address that HTTP listens on.")] = "127.0.0.1"
    port: Annotated[Port | None, _common("The HTTP port, by default 8000; 0 takes a free one.")] = None
    api_key: Annotated[Text | None, _common("The bearer token for every route but the health probes.")] = None
    served_model_name: Annotated[Text | None, _common("The model's name in requests. By default, MODEL.")] = None
    max_length: Annotated[Length | None, _common("The most tokens in a prompt and its output together.")] = None
    tensor_parallel: Annotated[int, Meta(ge=1, le=limits.RANKS), _common("How many ranks share the model.")] = 1
    pipeline_parallel: Annotated[int, Meta(ge=1, le=limits.RANKS), _common("How many stages divide its layers.")] = 1
    replicas: Annotated[int, Meta(ge=0, le=limits.REPLICAS), _common("How many copies of the model to run.")] = 1
    memory_fraction: Annotated[float, Meta(gt=0, le=1), _common("The share of free memory that may be used.")] = 0.9
    quantize: Annotated[
        Literal["int8", "int4", "fp8"] | None, _common("int8, int4 or fp8. Rounds the weights as they load.")
    ] = None

    model_alias: Annotated[list[Text], _model("Another name for the model in requests. May be repeated.")] = []
    revision: Annotated[Text | None, _model("A branch, tag or commit of a hub model.")] = None
    tokenizer: Annotated[Text | None, _model("A hub id, folder or GGUF file to take the tokenizer from.")] = None
    chat_template: Annotated[Text | None, _model("A Jinja chat template, or a file that holds one.")] = None
    tool_call_parser: Annotated[Text | None, _model("The format of tool calls, if the template's is wrong.")] = None
    reasoning_parser: Annotated[Text | None, _model("The format of reasoning, if the template's is wrong.")] = None
    trust_special_tokens: Annotated[bool, _model("Let users' messages and tool results hold control tokens.")] = False
    hf_overrides: Annotated[dict[str, Any], _model("A JSON object whose keys replace those of config.json.")] = {}
    model_impl: Annotated[
        ModelImpl, _model("auto, or transformers to serve even a native family from its class in that library.")
    ] = "auto"
    language_model_only: Annotated[bool, _model("Load no vision tower, and take no images.")] = False
    task: Annotated[
        Literal["auto", "generate", "pooling", "embed", "classify", "score"],
        _model("auto, generate, embed, classify, score, or pooling for whichever of the last three suits."),
    ] = "auto"
    pooling: Annotated[
        PoolingMode | None, _model("How to pool an embedding, in place of the model's way: cls, mean, lasttoken, max.")
    ] = None
    model_defaults: Annotated[bool, _model("Take sampling defaults from generation_config.json.")] = True
    override_generation_config: Annotated[
        dict[str, Any], _model("A JSON object whose keys replace those of generation_config.json.")
    ] = {}
    mm_processor_kwargs: Annotated[
        dict[str, Any], _model("A JSON object of options for the image processor, such as its size.")
    ] = {}
    speculate: Annotated[Text, _model("Speculative decoding: auto, off, ngram, or a draft model.")] = "auto"

    device: Annotated[str, _device("auto, cpu, cuda, or one card for each rank, as in cuda:2,3.")] = "auto"
    pipeline_partition: Annotated[Text | None, _device("The layers in each stage, as in 17,15.")] = None
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"], _device("auto, float32, bfloat16 or float16.")
    ] = "auto"
    kv_cache_dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16", "int16", "fp8", "int8", "q8_0"],
        _device("auto, or fp8. A CPU also takes float32, int16 (or float16, bfloat16) and int8 (or q8_0)."),
    ] = "auto"
    gpu_kernels: Annotated[Literal["auto", "torch"], _device("auto, which is Triton's where they work, or torch.")] = (
        "auto"
    )
    enforce_eager: Annotated[bool, _device("Capture no CUDA graphs.")] = False
    gpu_trial: Annotated[
        list[Literal[Trial, "all"]],
        _device(f"An unmeasured path: {', '.join(get_args(Trial))} or all. May be repeated."),
    ] = []
    cpu_kernels: Annotated[
        Literal["auto", "avx512", "avx2", "dotprod", "neon", "portable", "torch"],
        _device("auto, avx512, avx2, dotprod, neon, portable or torch."),
    ] = "auto"
    weight_cache_gb: Annotated[
        float, Meta(ge=0, le=1e6), _device("Disk space for a CPU's quantised weights; 0 keeps none.")
    ] = 64.0
    weight_cache_folder: Annotated[Text | None, _device("Where they go. By default, ~/.cache/octavo/weights.")] = None

    max_sequences: Annotated[Count | None, _batch("The most sequences running at once (GPU 256, CPU 64).")] = None
    step_tokens: Annotated[Count | None, _batch("The most tokens computed in a step (GPU 8192, CPU 512).")] = None
    kv_cache_tokens: Annotated[Count | None, _batch("The size of the KV cache, which otherwise sizes itself.")] = None
    max_prompt_tokens: Annotated[Count | None, _batch("The most tokens in a prompt, if fewer than that allows.")] = None
    max_waiting: Annotated[Count, _batch("The most requests queued; more are refused.")] = 4096
    request_timeout_s: Annotated[Seconds | None, _batch("The longest that any request may take.")] = None

    tokenizers: Annotated[int, Meta(ge=1, le=limits.TOKENIZERS), _front("Tokenizer processes, for each model.")] = 1
    gateways: Annotated[int, Meta(ge=1, le=limits.GATEWAYS), _front("Gateway processes, which share the ports.")] = 1

    kv_offload_gb: Annotated[float, Meta(ge=0, le=1e6), _offload("Host memory for evicted KV, for each replica.")] = 0.0
    kv_offload_folder: Annotated[Text | None, _offload("Keeps KV, and so users' prompts, here across restarts.")] = None
    kv_offload_folder_gb: Annotated[float, Meta(gt=0, le=1e6), _offload("The most that its files may total.")] = 64.0

    api_key_file: Annotated[Text | None, _http("A file that holds the API key, to keep it out of `ps`.")] = None
    tls_cert: Annotated[Text | None, _http("A PEM certificate chain, for HTTPS and gRPC.")] = None
    tls_key: Annotated[Text | None, _http("Its private key, unless that is in the same file.")] = None
    cors_origin: Annotated[list[Text], _http("An origin whose pages may call the server, or *. May be repeated.")] = []
    allowed_host: Annotated[list[Text], _http("A name that the Host header may hold, or *. May be repeated.")] = []
    allowed_media_domain: Annotated[list[Text], _http("A host that images may be fetched from. May be repeated.")] = []
    grpc_port: Annotated[Port | None, _http("A port for Triton's gRPC protocol; 0 takes a free one.")] = None
    max_unread_tokens: Annotated[Count, _http("How far a stream's reader may fall behind.")] = 32_768
    send_timeout_s: Annotated[Seconds, _http("How long a stream's reader may take nothing.")] = 300.0
    keep_alive_s: Annotated[Seconds, _http("A stream that is quiet for this long is sent a keep-alive.")] = 5.0
    response_store_gb: Annotated[float, Meta(ge=0, le=1e6), _http("Memory for stored responses; 0 stores none.")] = 0.25
    response_lifetime_s: Annotated[Seconds, _http("How long a stored response outlives its last use.")] = 86_400.0
    tgi: Annotated[TgiSettings, _http("Limits for TGI's routes.")] = TgiSettings()
    mii: Annotated[MiiSettings, _http("Options for MII's clients.")] = MiiSettings()

    lora: Annotated[dict[Text, Text], _lora("An adapter, as NAME=PATH, with a folder or hub id. May be repeated.")] = {}
    lora_folder: Annotated[Text | None, _lora("Lets HTTP clients load adapters from under it, and unload any.")] = None
    lora_slots: Annotated[Size | None, _lora("The most adapters in one step. By default 8, if adapters are on.")] = None
    max_lora_rank: Annotated[int, Meta(ge=1, le=limits.ADAPTER_RANK), _lora("The highest rank of an adapter.")] = 64
    lora_cache_gb: Annotated[float, Meta(gt=0, le=1e6), _lora("Host memory for adapters, on each rank.")] = 4.0
    lora_store_gb: Annotated[float, Meta(gt=0, le=1e6), _lora("The most that the adapters' files may total.")] = 64.0

    name: Annotated[Text | None, _run("The deployment's name. By default, the last part of MODEL.")] = None
    log_format: Annotated[Literal["text", "json"], _run("text or json.")] = "text"
    log_level: Annotated[Literal["debug", "info", "warning", "error"], _run("debug, info, warning or error.")] = "info"
    log_requests: Annotated[bool | None, _run("Log each request's ids, times and error, and never its text.")] = None
    otlp_traces_endpoint: Annotated[Text | None, _run("An OpenTelemetry collector, as in grpc://host:4317.")] = None
    otlp_service_name: Annotated[Text | None, _run("The spans' service. By default OTEL_SERVICE_NAME, or octavo.")] = (
        None
    )
    drain_timeout_s: Annotated[float, Meta(ge=0, le=1e7), _run("How long a stop waits for open requests.")] = 30.0
    handshake_timeout_s: Annotated[Seconds, _run("How long a new process has to make contact.")] = 120.0
    stall_timeout_s: Annotated[float, Meta(ge=0.1, le=1e6), _run("How long a process or host may be frozen.")] = 10.0
    step_timeout_s: Annotated[Seconds | None, _run("How long a step may take (GPU 120, CPU 1800).")] = None
    recovery_timeout_s: Annotated[Seconds, _run("How long requests wait while there is no replica.")] = 900.0
    max_restarts: Annotated[Size, _run("The most restarts in a row that may come to nothing.")] = 5

    models: Annotated[dict[Text, dict[str, Any]], _models("A table of settings for each model, by its name.")] = {}
    lazy: Annotated[bool, _models("Load a model on its first request, and unload it if memory runs short.")] = False
    idle_unload_s: Annotated[Seconds | None, _models("Unload a model that has had no request for this long.")] = None
    load_timeout_s: Annotated[Seconds, _models("How long a model may take to load, if others may be waiting.")] = 3600.0

    cluster_listen: Annotated[Text | None, _hosts("HOST:PORT, at which other hosts' replicas may join.")] = None
    join: Annotated[Text | None, _hosts("HOST:PORT of a deployment. Runs replicas for it, and nothing else.")] = None
    cluster_key: Annotated[Text | None, _hosts("This host's file from `octavo keygen`.")] = None
    ray: Annotated[Text | None, _hosts("A Ray cluster's address, or auto. Ray then places the ranks.")] = None
    only: Annotated[Part | None, _hosts("Runs one part: gateway, tokenizer, scheduler or replica.")] = None
    replica: Annotated[Size | None, _hosts("Which one, with --only replica.")] = None

    random_weights: Annotated[bool, _bench("Make up the weights, so that config.json is enough.")] = False
    fake_workers: Annotated[bool, _bench("Run no model, and make up tokens at once. For measuring the rest.")] = False
    fake_step_ms: Annotated[float, Meta(ge=0, le=1e6), _bench("How long a fake worker's step takes.")] = 0.0

    def __post_init__(self) -> None:
        if self.name and (len(self.name) > limits.NAME_CHARS or not self.name.isprintable()):
            raise ValueError(f"name: must be at most {limits.NAME_CHARS} printable characters")
        if not re.fullmatch(r"auto|cpu|cuda(:\d+(,\d+)*)?", self.device):
            forms = "auto, cpu, cuda or a list of cards such as cuda:2,3"
            raise ValueError(f"device: must be {forms}, not {self.device!r}")
        if ":" in self.device and (cards := len(self.all_cards)) != (ranks := self.ranks * self.replicas):
            factors = "tensor_parallel" + " times pipeline_parallel" * (self.pipeline_parallel > 1)
            raise ValueError(f"device: names {cards} cards, and {factors} times replicas is {ranks}")
        self._check_stages()
        self._check_cluster()
        self._check_access()
        if self.otlp_traces_endpoint:
            split_endpoint(self.otlp_traces_endpoint)
        elif self.otlp_service_name:
            raise ValueError("otlp_service_name: would have no effect without otlp_traces_endpoint")
        if self.max_sequences and self.step_tokens and self.step_tokens < self.max_sequences:
            raise ValueError("step_tokens: must be at least max_sequences, so that each sequence moves in each step")
        if self.max_prompt_tokens and self.max_length and self.max_prompt_tokens > self.max_length:
            raise ValueError("max_prompt_tokens: would have no effect, since it is more than max_length")
        if self.fake_step_ms and not self.fake_workers:
            raise ValueError("fake_step_ms: would have no effect without fake_workers")
        if self.fake_workers and (self.names_adapters or self.quantize or self.cpu_kernels != "auto"):
            raise ValueError("fake_workers: they take no adapters, quantize or cpu_kernels")
        if self.fake_workers and self.speculate not in ("auto", "off"):
            raise ValueError("speculate: would have no effect with fake_workers")
        if self.fake_workers and (self.gpu_trial or self.kv_cache_dtype != "auto"):
            raise ValueError("fake_workers: they take no gpu_trial or kv_cache_dtype")
        if self.fake_workers and (self.kv_offload_gb or self.kv_offload_folder):
            raise ValueError("fake_workers: they have no KV for kv_offload_gb or kv_offload_folder")
        if not self.kv_offload_folder and self.kv_offload_folder_gb != FIELDS["kv_offload_folder_gb"].default:
            raise ValueError("kv_offload_folder_gb: would have no effect without kv_offload_folder")
        if self.gpu_trial and self.gpu_kernels == "torch":
            raise ValueError("gpu_trial: would have no effect, since gpu_kernels is torch")
        if self.enforce_eager and "step-graphs" in self.gpu_trial:
            raise ValueError("gpu_trial: step-graphs captures graphs, which enforce_eager forbids")
        if self.lora_slots == 0 and (self.lora or self.lora_folder):
            raise ValueError("lora_slots: is 0, which leaves no room for lora or lora_folder")
        for name in ("max_lora_rank", "lora_cache_gb", "lora_store_gb"):
            if not self.adapter_slots and getattr(self, name) != FIELDS[name].default:
                raise ValueError(f"{name}: would have no effect without lora, lora_folder or lora_slots")

    def _check_cluster(self) -> None:
        for name in ("cluster_listen", "join"):
            if (address := getattr(self, name)) is None:
                continue
            if not (found := re.fullmatch(rf"{_HOST}:(\d+)", address)) or not 0 < int(found[1]) < 2**16:
                raise ValueError(f"{name}: must be HOST:PORT, not {address!r}")
            if not self.cluster_key:
                raise ValueError(f"{name}: needs cluster_key, a file from `octavo keygen`")
        if self.cluster_key and not (self.cluster_listen or self.join):
            raise ValueError("cluster_key: would have no effect without cluster_listen or join")
        if self.join and (self.cluster_listen or self.ray or self.only not in (None, "replica")):
            raise ValueError("join: runs replicas alone, so it goes without cluster_listen, ray and only")
        if self.ray and not re.fullmatch(rf"auto|{_HOST}:\d{{1,5}}", self.ray):
            raise ValueError(f"ray: must be auto or the HOST:PORT of the cluster's head, not {self.ray!r}")
        if self.ray and (self.only or not self.replicas or ":" in self.device):
            raise ValueError("ray: places every rank, so it goes without only, a list of cards, and 0 replicas")
        if not self.replicas and not self.cluster_listen:
            raise ValueError("replicas: may be 0 only with cluster_listen, so that others can join")
        if self.fixes_model and (name := next(filter(partial(getattr, self), ("models", "lazy", "idle_unload_s")), "")):
            raise ValueError(f"{name}: cannot go with {self.fixes_model}, which spreads one model over several parts")
        if self.only and not (self.name or self.join):
            raise ValueError("only: needs name, by which the parts find each other")
        if self.only == "replica" and not 0 <= (-1 if self.replica is None else self.replica) < self.replicas:
            raise ValueError(f"replica: must be from 0 to {self.replicas - 1}, since replicas is {self.replicas}")
        if self.replica is not None and self.only != "replica":
            raise ValueError("replica: would have no effect unless only is replica")

    def _check_stages(self) -> None:
        if self.ranks > limits.RANKS:
            raise ValueError(f"pipeline_parallel: times tensor_parallel may be at most {limits.RANKS}")
        if (text := self.pipeline_partition) and not re.fullmatch(r"[1-9][0-9]{0,5}(, ?[1-9][0-9]{0,5})*", text):
            raise ValueError(f"pipeline_partition: must be a number of layers for each stage, not {text[:100]!r}")
        if text and (count := text.count(",") + 1) != self.pipeline_parallel:
            raise ValueError(
                f"pipeline_partition: lists {count} stages, and pipeline_parallel is {self.pipeline_parallel}"
            )

    def _check_access(self) -> None:
        if self.api_key and self.api_key_file:
            raise ValueError("api_key: give it or api_key_file, and not both")
        if self.tls_key and not self.tls_cert:
            raise ValueError("tls_key: needs tls_cert")
        for origin in self.cors_origin:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s]+", origin):
                forms = "* or a scheme and host, as in https://example.com"
                raise ValueError(f"cors_origin: must be {forms}, not {origin!r}")
        for host in self.allowed_host:
            if not re.fullmatch(r"\*|(\*\.)?[\w-]+(\.[\w-]+)*", host, re.ASCII):
                forms = "*, or a name with no scheme or port, as in example.com or *.example.com"
                raise ValueError(f"allowed_host: must be {forms}, not {host!r}")
        for host in self.allowed_media_domain:
            if not re.fullmatch(r"(\*\.(?!.*\b\d+$))?[\w-]+(\.[\w-]+)*", host, re.ASCII):
                forms = "a name with no scheme or port, as in example.com or *.example.com"
                raise ValueError(f"allowed_media_domain: must be {forms}, not {host!r}")

    @property
    def parts(self) -> tuple[Part, ...]:
        """The parts that this supervisor runs. Workers come first, since they take longest to start."""
        if self.only or self.join:
            return (self.only or "replica",)
        parts: tuple[Part, ...] = ("replica", "tokenizer", "scheduler")
        return parts if self.port is None and self.grpc_port is None else (*parts, "gateway")

    @property
    def fixes_model(self) -> str | None:
        """The flag, if any, that leaves some processes to others, so that the deployment has one model for good."""
        given = (name for name in ("only", "join", "ray", "cluster_listen") if getattr(self, name))
        return next((f"--{name.replace('_', '-')}" for name in given), None)

    @property
    def on_demand(self) -> bool:
        """Whether the model may be without processes until a request comes."""
        return self.lazy or self.idle_unload_s is not None

    @property
    def draft_model(self) -> str | None:
        return None if self.speculate in ("auto", "off", "ngram") else self.speculate

    @property
    def adapter_slots(self) -> int:
        """The number of LoRA slots. It is 0 if adapters are off, so that they cost no memory or start-up time."""
        # Triton's clients send adapters with their requests, and have no setting to ask for that.
        implied = self.names_adapters or (self.grpc_port is not None and not self.fake_workers)
        return _DEFAULT_ADAPTER_SLOTS * implied if self.lora_slots is None else self.lora_slots

    @property
    def names_adapters(self) -> bool:
        return bool(self.lora or self.lora_folder or self.lora_slots)

    @property
    def ranks(self) -> int:
        """The workers of one replica. Those of a stage are numbered together."""
        return self.tensor_parallel * self.pipeline_parallel

    @property
    def all_cards(self) -> list[int]:
        """The GPU of each rank, replica by replica."""
        listed = self.device.partition(":")[2]
        return list(map(int, listed.split(",") if listed else range(self.ranks * self.replicas)))

    @property
    def cards(self) -> list[int]:
        """The GPUs of this replica."""
        return self.all_cards[(self.replica or 0) * self.ranks :][: self.ranks]

    @property
    def public_model_name(self) -> str:
        return self.served_model_name or self.model

    @property
    def model_names(self) -> set[str]:
        return {self.public_model_name, *self.model_alias}


FIELDS = {field.name: field for field in msgspec.structs.fields(Settings)}
DESCRIPTIONS: dict[str, str] = {name: get_args(field.type)[-1].description for name, field in FIELDS.items()}
TOPICS: dict[str, str] = {name: get_args(field.type)[-1].title for name, field in FIELDS.items()}


def parse_settings(values: dict[str, Any]) -> Settings:
    for name, value in values.items():
        if name not in DESCRIPTIONS and (likely := likely_setting(name, DESCRIPTIONS)):
            raise StartupError(f"bad setting: {name} is not a setting. Did you mean {likely}?")
        try:
            msgspec.json.encode(value)  # as it will be, on its way to the actors
        except (TypeError, ValueError) as error:
            raise StartupError(f"bad setting: {name}: {error}") from None
    if not values.get("model") and isinstance(tables := values.get("models"), dict) and tables:
        first, table = next(iter(tables.items()))
        if values.get("served_model_name"):
            raise StartupError("bad setting: served_model_name: would have no effect, since each table names its model")
        source = table.get("model", first) if isinstance(table, dict) else first
        values = values | {"model": source, "served_model_name": first}
    try:
        return convert(values, Settings)
    except msgspec.ValidationError as error:
        fault = blame_field(error)
        meaning = f" ({DESCRIPTIONS[fault.field]})" if fault.field in DESCRIPTIONS else ""
        raise StartupError(f"bad setting: {fault}{meaning}") from None
