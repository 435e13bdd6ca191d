"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

import enum
import json
import logging
import os
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer
from msgspec.structs import replace
from typer import Argument, Option

import octavo
from octavo.protocol.config import deployments
from octavo.protocol.config.models import DEPLOYMENT_SETTINGS, with_models
from octavo.protocol.config.settings import Settings, parse_settings
from octavo.protocol.errors import OctavoError, StartupError
from octavo.services.cli import vllm
from octavo.services.cli.commands.bench import DEFAULT_SETTINGS, bench
from octavo.services.cli.commands.doctor import doctor
from octavo.services.cli.commands.models import load, status, unload
from octavo.services.cli.commands.tune import OTHER_SETTINGS, tune
from octavo.services.cli.console import escape_controls, print_table
from octavo.services.cli.generation_flags import with_generation
from octavo.services.cli.help import TopicCommand
from octavo.services.cli.settings_flags import Model, with_settings

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

_SERVER_SETTINGS = (
    *("host", "port", "grpc_port", "served_model_name", "model_alias", "lora_folder", "join", "only", "replica"),
    *("api_key", "api_key_file", "tls_cert", "tls_key", "cors_origin", "max_unread_tokens", "send_timeout_s"),
    *("keep_alive_s", "allowed_host", "allowed_media_domain", "response_store_gb", "response_lifetime_s"),
    *("models", "lazy", "idle_unload_s", "load_timeout_s", "gateways"),
)
# `batch` keeps the models and their names, since a batch line names its model as an HTTP request does.
# It names its images in the same way.
_FOR_BATCH = ("served_model_name", "model_alias", "models", "allowed_media_domain")
_NOT_FOR_BATCH = tuple(name for name in _SERVER_SETTINGS if name not in _FOR_BATCH)
_NOT_FOR_BENCH = tuple(name for name in _SERVER_SETTINGS if name != "gateways")
_TARGET_HELP = (
    "A running deployment's name, a hub id or folder to start, or with --name a model of that deployment. "
    "By default, the only running deployment."
)
Raw = Annotated[bool, Option("--raw", help="Do not apply the model's chat template.")]
System = Annotated[str | None, Option(help="The system message.")]
Adapter = Annotated[str | None, Option(help="Answer with this adapter. By default, the one --lora.")]
_InputFormat = enum.StrEnum("_InputFormat", ["jsonl", "csv", "lines"])


def _print_version(wanted: bool) -> None:
    if wanted:
        print(octavo.__version__)  # type: ignore[attr-defined]
        raise typer.Exit


@app.callback()
def _root(version: Annotated[bool, Option("--version", callback=_print_version, help="Print it.")] = False) -> None:
    """Octavo, a language-model server."""


@app.command(cls=TopicCommand)
@with_settings(without=_SERVER_SETTINGS)
@with_generation
def generate(
    model: Model,
    prompt: Annotated[str, Argument(help="The prompt, or - to read it from standard input.")],
    keywords: Any,
    raw: Raw = False,
    **settings: Any,
) -> None:
    """Stream one answer, from a cluster that is started and stopped for it."""
    text = sys.stdin.read() if prompt == "-" else prompt
    if len(adapters := settings.get("lora", {})) > 1:
        raise OctavoError("generate answers with one adapter, so give --lora once")
    with octavo.serve(model, **settings) as client:
        pieces = client.stream(
            [{"role": "user", "content": text}] if client.has_chat_template and not raw else text,
            adapter=next(iter(adapters), None),
            **keywords,
        )
        for piece in pieces:
            print(escape_controls(piece.reasoning), end="", file=sys.stderr, flush=True)
            print(escape_controls(piece.text) if sys.stdout.isatty() else piece.text, end="", flush=True)
        print(flush=True)


@app.command(cls=TopicCommand)
@with_settings(without=_SERVER_SETTINGS, needs_model=False, log_level="warning")
@with_generation
def chat(
    context: typer.Context,
    keywords: Any,
    model: Annotated[str | None, Argument(help=_TARGET_HELP, envvar="OCTAVO_MODEL")] = None,
    system: System = None,
    adapter: Adapter = None,
    **settings: Any,
) -> None:
    """Talk with a model. Ctrl-C stops an answer, and Ctrl-D leaves."""
    from octavo.services.cli.commands.chat import run_chat
    from octavo.services.cli.targets import Target

    target = Target("chat", model, settings, _given_flags(context))
    run_chat(target, keywords | ({"adapter": adapter} if adapter else {}), system)


@app.command(cls=TopicCommand)
@with_settings(without=_NOT_FOR_BATCH, needs_model=False, log_level="warning")
@with_generation
def batch(
    context: typer.Context,
    keywords: Any,
    path: Annotated[Path, Argument(metavar="IN", help="OpenAI batch lines, other JSON Lines, CSV or plain lines.")],
    out: Annotated[Path, Argument(metavar="OUT", help="JSON Lines, or a table if it ends in .csv or .tsv.")],
    model: Annotated[str | None, Option(help=_TARGET_HELP, envvar="OCTAVO_MODEL")] = None,
    template: Annotated[str | None, Option(help="As in 'Translate {text}', or a file. By default {prompt}.")] = None,
    id_column: Annotated[str | None, Option(help="By default custom_id or id, or else rows are numbered.")] = None,
    system: System = None,
    raw: Raw = False,
    adapter: Adapter = None,
    input_format: Annotated[_InputFormat | None, Option(help="jsonl, csv or lines. By default, by its name.")] = None,
    encoding: Annotated[str | None, Option(help="By default UTF-8, or what a byte-order mark says.")] = None,
    dimensions: Annotated[int | None, Option(help="Keep this many leading values of each embedding.")] = None,
    prompt_name: Annotated[str | None, Option(help="An embedding model's prompt to use, such as query.")] = None,
    **settings: Any,
) -> None:
    """Answer every row of a file, in order. After a kill, the same command resumes."""
    from octavo.services.cli.commands.batch import InputOptions, run_batch
    from octavo.services.cli.targets import Target

    options = InputOptions(template, id_column, system, raw, input_format and input_format.value, encoding)
    embedding = {"dimensions": dimensions, "prompt_name": prompt_name}
    target = Target("batch", model, settings, _given_flags(context))
    run_batch(path, out, options, target, keywords | ({"adapter": adapter} if adapter else {}), embedding)


@app.command(cls=TopicCommand)
@with_settings()
def serve(
    context: typer.Context,
    model: Model = "",
    more_models: Annotated[list[str] | None, Argument(metavar="[MODEL]...", help="More, behind the same port.")] = None,
    **settings: Any,
) -> None:
    """Serve models over HTTP and to the SDK, until stopped. The vLLM flags shown here work too."""
    from octavo.protocol.logs import configure_logging
    from octavo.services.supervisor.supervisor import Supervisor

    defaults = {"port": 8000, "log_requests": True}
    models = [model, *(more_models or ())] if model else []
    checked = parse_settings(with_models(defaults | (context.obj or {}) | settings, models))
    checked = _with_credentials(checked, from_tgi="tgi" in (context.obj or {}))
    configure_logging("supervisor", checked)
    try:
        Supervisor(checked, on_ready=lambda _: None, owner_pid=None).run()
    except OctavoError as error:
        if checked.log_format != "json":
            raise
        logging.getLogger("octavo").error("%s", error)
        raise typer.Exit(1) from None


@app.command(add_help_option=False, context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def tgi(context: typer.Context) -> None:
    """Serve with the flags and variables of text-generation-launcher."""
    from octavo.services.cli.tgi import translate

    settings, others = translate(context.args)
    app(["serve", settings.pop("model"), *others], prog_name="octavo", obj=settings)


@app.command()
def keygen(folder: Annotated[Path, Argument(help="Where to write scheduler.key and worker.key.")]) -> None:
    """Make the keys with which replicas on other hosts join a deployment."""
    from octavo.protocol.transport.keys import write_keys

    for path in write_keys(folder):
        print(path)


@app.command()
def ps(as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False) -> None:
    """List your running deployments."""
    rows = [
        {
            "name": record.name,
            "model": _model_names(record),
            "state": "ready" if record.ready else "starting",
            "pid": record.pid,
            "url": record.url,
            "uptime_s": round(time.time() - record.started_at_s),
        }
        for record in deployments.list_deployments()
    ]
    if as_json:
        print(json.dumps(rows))
    elif rows:
        cells = (["-" if value is None else str(value) for value in row.values()] for row in rows)
        print_table([[key.upper() for key in rows[0]], *cells])
    else:
        print("No deployment is running.")


@app.command()
def stop(
    name: Annotated[str, Argument(help="As `octavo ps` lists it.")],
    now: Annotated[bool, Option("--now", help="End open requests with an error.")] = False,
) -> None:
    """Stop a deployment once its open requests have ended, and wait until its processes are gone."""
    deployments.stop_deployment(deployments.find_deployment(name), drain=not now)


app.command(cls=TopicCommand)(with_settings(without=_NOT_FOR_BENCH, **DEFAULT_SETTINGS)(bench))
app.command(cls=TopicCommand)(with_settings(without=DEPLOYMENT_SETTINGS, has_config=False)(load))
app.command()(unload)
app.command()(status)
app.command()(doctor)
app.command(cls=TopicCommand)(with_settings(without=OTHER_SETTINGS)(tune))


def _model_names(record: deployments.Deployment) -> str:
    """The model that the deployment began with, unless it has others now."""
    from octavo.protocol.actor import RunFolder

    entries = RunFolder(Path(record.folder)).read_models()
    if entries is None or [entry.folder for entry in entries] == [record.folder]:
        return record.model
    return ", ".join(entry.name for entry in entries)


def _with_credentials(settings: Settings, from_tgi: bool) -> Settings:
    """Adds `VLLM_API_KEY` if no other key is given, and refuses to serve unprotected because of an empty variable."""
    if "gateway" not in settings.parts:
        return settings
    if not settings.tls_cert:
        _refuse_empty("TLS", "OCTAVO_TLS_CERT")
    if settings.api_key or settings.api_key_file:
        return settings
    _refuse_empty("a key", "OCTAVO_API_KEY", "OCTAVO_API_KEY_FILE", "VLLM_API_KEY", *["API_KEY"] * from_tgi)
    return replace(settings, api_key=os.environ.get("VLLM_API_KEY"))


def _refuse_empty(protection: str, *variables: str) -> None:
    """A variable that is set but empty usually means that a secret is missing."""
    for variable in variables:
        if os.environ.get(variable) == "":
            raise StartupError(
                f"{variable} is set and empty. Give it a value, or unset it to serve without {protection}"
            )


def _given_flags(context: typer.Context) -> set[str]:
    """The parameters that were on the command line, as opposed to in variables."""
    sources = {name: context.get_parameter_source(name) for name in context.params}
    return {name for name, source in sources.items() if source and source.name == "COMMANDLINE"}


def main() -> None:
    try:
        arguments = sys.argv[1:]
        app(["serve", *vllm.translate(arguments[1:])] if arguments[:1] == ["serve"] else arguments, prog_name="octavo")
    except (OctavoError, OSError) as error:
        sys.exit(escape_controls(f"error: {error}"))


if __name__ == "__main__":
    main()
