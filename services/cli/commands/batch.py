"""`octavo batch`: validates the input before a model is loaded, then runs the rows that have no result yet."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import typer
import uvloop

from octavo.protocol.client.keywords import Keywords
from octavo.protocol.config.settings import Settings
from octavo.protocol.conversion import without_nulls
from octavo.protocol.errors import RequestError, UnavailableError, field_names
from octavo.services.batch.answers import Answerer
from octavo.services.batch.feeding import Feeder, Finished
from octavo.services.batch.inputs import Row, RowReader
from octavo.services.batch.outputs import choose_output
from octavo.services.batch.pooling import Flags, Pooler
from octavo.services.batch.resume import Journal, Result, open_journal
from octavo.services.batch.source import BatchError, InputFile
from octavo.services.batch.templates import Template
from octavo.services.cli.console import print_stderr
from octavo.services.cli.generation_flags import FLAG_NAMES
from octavo.services.cli.progress import BatchProgress
from octavo.services.cli.settings_flags import flag_name
from octavo.services.cli.targets import Target
from octavo.services.serving.models import ServedModel, connect_all, open_model

_SHOWN_FAULTS = 5
# The settings that change answers. The others, such as sizes, may differ when a job resumes.
_OUTPUT_SETTINGS = (
    *("model", "revision", "tokenizer", "chat_template", "hf_overrides", "model_defaults", "dtype", "quantize"),
    *("random_weights", "fake_workers", "trust_special_tokens", "override_generation_config"),
    *("tool_call_parser", "reasoning_parser", "task", "pooling", "mm_processor_kwargs"),
)


@dataclass(frozen=True)
class InputOptions:
    """The flags that say how to make prompts of the input."""

    template: str | None = None
    id_column: str | None = None
    system: str | None = None
    raw: bool = False
    input_format: str | None = None
    encoding: str | None = None


class Job:
    def __init__(
        self, source: InputFile, out: Path, options: InputOptions, target: Target, keywords: Keywords, embedding: Flags
    ) -> None:
        """`embedding` has the flags that only an embedding takes."""
        self._embedding = without_nulls(embedding)
        self._out, self._options, self._target, self._keywords = out, options, target, keywords
        self._template = Template(options.template)
        self._shown_faults: list[str] = []
        self._input = RowReader(source, options.input_format, self._template, options.id_column)
        self._output = choose_output(out, self._input)
        if self._input.has_requests:
            for name in ("template", "id_column", "system", "raw"):
                if getattr(options, name):
                    raise BatchError(f"{flag_name(name)} would have no effect: {source.name} holds OpenAI requests")
        elif "adapter" not in keywords and (adapter := target.implied_adapter()):
            keywords["adapter"] = adapter
        if options.system is not None and options.raw:
            raise BatchError("--system needs the chat template, which --raw leaves out")

    def run(self) -> None:
        # Older releases did not record this setting, so it is compared only if the journal has it.
        newer = {"--kv-cache-dtype": self._target.settings.kv_cache_dtype}
        with open_journal(self._out, self._description(), self._output, newer) as journal:
            if not journal.done:  # once there are results, --encoding can no longer change
                self._input.source.check_encoding()
            total = self._count_rows()
            # Skipping finished rows can take long enough to time a connection out, so it is done before connecting.
            rows = (row for row in self._input.rows() if not journal.has(row.number))
            if first := next(rows, None):
                if journal.done:
                    print_stderr(f"Resuming: {journal.done:,} of {total:,} rows are done")
                try:
                    uvloop.run(self._feed(itertools.chain([first], rows), journal, total))
                except (KeyboardInterrupt, UnavailableError) as error:
                    advice = f"{journal.done:,} of {total:,} rows are done, and the same command goes on from there"
                    if isinstance(error, UnavailableError):
                        raise BatchError(f"{error}. {advice}") from None
                    print_stderr(f"Interrupted: {advice}")
                    raise typer.Exit(130) from None
            self._input.source.check_unchanged()
            journal.finish()
        if journal.failed == total:
            example = "".join(f" ({fault})" for fault in self._shown_faults[:1])
            raise BatchError(f"every row failed{example}. {self._out} has the reasons; remove it to try again")
        has = "has" if first else "already has"
        print_stderr(f"{self._out} {has} all {total:,} rows, of which {journal.failed:,} failed")

    def _description(self) -> dict[str, Any]:
        """What must not change when a job resumes. Defaults are left out, so that a release can add a flag."""
        settings, usual = self._target.settings, Settings(model="")
        current = {name: getattr(settings, name) for name in _OUTPUT_SETTINGS}
        given = {name: value for name, value in current.items() if value != getattr(usual, name)}
        if os.path.exists(settings.model):
            given["model"] = os.path.realpath(settings.model)
        if adapter := settings.lora.get(self._keywords.get("adapter") or ""):
            given["lora"] = os.path.realpath(adapter) if os.path.isdir(adapter) else adapter
        given |= {name: value for name, value in vars(self._options).items() if value} | dict(self._keywords)
        given |= self._embedding
        if self._options.template:
            given["template"] = self._template.text
        flags = {FLAG_NAMES.get(name) or flag_name(name): value for name, value in given.items()}
        return {"the input": self._input.source.sha256} | flags

    def _count_rows(self) -> int:
        """Counts the rows, and reports unreadable ones while it is still cheap to stop and fix them."""
        name, table = self._input.source.name, self._input.table
        if table and table.has_title:
            print_stderr(f"{name}: the header is line {table.header_line}, and what is above it is passed over")
        total, faults, first_fault = 0, 0, ""
        for row in self._input.rows():
            total, faults = row.number, faults + bool(row.fault)
            if row.fault and faults <= _SHOWN_FAULTS:
                first_fault = first_fault or f"line {row.line}: {row.fault}"
                print_stderr(f"{name}, line {row.line}: {row.fault}")
        if faults > _SHOWN_FAULTS:
            print_stderr(f"{name}: {faults - _SHOWN_FAULTS:,} more rows cannot be read")
        if not total:
            raise BatchError(f"{name} has a header and no rows")
        if faults == total:
            raise BatchError(f"no row of {name} can be read, starting with {first_fault}")
        return total

    async def _feed(self, rows: Iterator[Row], journal: Journal, total: int) -> None:
        def record(finished: Finished) -> None:
            self._input.source.check_unchanged()
            if results := [Result(row.number, bool(one.error), self._output.encode(row, one)) for row, one in finished]:
                journal.record(results)
            for row, answer in finished:
                progress.tokens += answer.completion_tokens or answer.prompt_tokens
                if answer.error and not row.fault and len(self._shown_faults) < _SHOWN_FAULTS:
                    self._shown_faults.append(f"{self._input.source.name}, line {row.line}: {answer.error}")
                    print_stderr(self._shown_faults[-1])
            progress.show(journal.done, journal.failed)

        async with (
            await self._target.open(self._keywords, journal.commit, may_pool=True) as client,
            connect_all(client.name) as registry,
            open_model(registry, client.model) as model,
        ):
            journal.pin_commit(model.info.commit)
            pooler = await self._pooler(model)
            if self._options.system is not None and not client.has_chat_template:
                raise BatchError(f"--system needs a chat template, and {client.model} has none. Use --template")
            print_stderr(f"Answering with {client.model}, in the deployment {client.name}")
            answerer = Answerer(registry, model, self._keywords, self._options.system, self._options.raw, pooler)
            with BatchProgress(total, journal.done) as progress:
                await Feeder(client.name, model, answerer).run(rows, record)

    async def _pooler(self, model: ServedModel) -> Pooler:
        """Checks that the flags suit the model, if it is to answer plain rows."""
        pooler = Pooler(model, {**self._keywords, **self._embedding})
        if self._input.has_requests:
            return pooler
        if model.info.pooling and (self._options.raw or self._options.system is not None):
            flag = "--raw" if self._options.raw else "--system"
            raise BatchError(f"{flag} would have no effect, since {model.name} generates no text")
        with field_names(FLAG_NAMES | {name: flag_name(name) for name in self._embedding}):
            if model.info.pooling:
                await pooler.check_for_rows()
            elif self._embedding:
                raise RequestError(f"would have no effect, since {model.name} does not embed", min(self._embedding))
        return pooler


def run_batch(
    path: Path, out: Path, options: InputOptions, target: Target, keywords: Keywords, embedding: Flags
) -> None:
    with contextlib.closing(InputFile(path, options.encoding)) as source:
        Job(source, out, options, target, keywords, embedding).run()
