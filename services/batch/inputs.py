"""Reads JSON Lines, CSV or plain lines as rows."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from octavo.protocol import limits
from octavo.protocol.errors import RequestError
from octavo.services.batch.source import BatchError, InputFile, Line
from octavo.services.batch.tables import Table, header_candidates
from octavo.services.batch.templates import Template, field_key
from octavo.services.serving.pooling import answers as pooling

_FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv"}
_ID_FIELDS = ("custom_id", "id")
_REQUEST_KEYS = ("custom_id", "method", "url", "body", "metadata")
# Batch rows have a lower priority than the default, so that other clients' requests start sooner.
PRIORITY = 1
RESPONSES_URL = "/v1/responses"
_URLS = ("/v1/chat/completions", "/v1/completions", RESPONSES_URL, *pooling.ENDPOINTS)


@dataclass
class Row:
    """One unit of work. It has either a prompt, an OpenAI request's URL and body, or a fault."""

    # Rows are counted from 1.
    number: int
    line: int
    id: str | int | None
    chars: int = 0
    prompt: str = ""
    url: str = ""
    body: dict[str, Any] | None = None
    fault: RequestError | None = None
    # Where the row's values are in the prompt. Special tokens in them stay text.
    cell_spans: list[tuple[int, int]] | None = None


class RowReader:
    def __init__(self, source: InputFile, file_format: str | None, template: Template, id_column: str | None) -> None:
        self.source, self._template = source, template
        self._id_fields = [field_key(id_column)] if id_column else [*_ID_FIELDS]
        self._needs_id = bool(id_column)
        top = [*itertools.islice(self._lines(), limits.BATCH_HEADER_LINES)]
        if not top:
            raise BatchError(f"{source.name} is empty")
        self.format = file_format or _FORMATS.get(Path(source.name).suffix.lower()) or self._infer_format(top)
        # Whether the lines are OpenAI batch requests, as opposed to fields for the template.
        self.has_requests = False
        self.table: Table | None = None
        # Rows are numbered only in a file without ids, where a number cannot be taken for another row's id.
        self._has_ids = False
        if self.format == "csv":
            self.table = Table(source, top, [*template.fields, *(self._id_fields if id_column else [])])
            if len(ids := [name for name in self._id_fields if name in self.table.names]) > 1:
                raise BatchError(f"{source.name} has the columns {' and '.join(ids)}. Choose one with --id-column")
            for name in (*template.fields, *ids):
                self.table.require_single(name)
            self._has_ids = bool(ids)
        elif self.format == "jsonl":
            objects = self._first_objects([line for line in top if not _is_comment(line)] or top)
            self.has_requests = any(map(_is_request, objects))
            self._has_ids = any(field_key(name) in self._id_fields for one in objects for name in one)
        elif template.fields != ["prompt"] or id_column:
            raise BatchError("plain lines have no columns: --template may use only {prompt}, and --id-column is no use")

    def rows(self) -> Iterator[Row]:
        """Yields the rows from the start, skipping blank lines."""
        if self.table:
            for number, (line, cells, fault) in enumerate(self.table.records(), 1):
                with _recording_fault(row := Row(number, line, None if self._has_ids else str(number))):
                    self._fill(row, dict(zip(self.table.names, cells, strict=True)), fault)
                yield row
            return
        lines = (line for line in self._lines() if not (self.format == "jsonl" and _is_comment(line)))
        for number, (line, text, fault) in enumerate(lines, 1):
            with _recording_fault(row := Row(number, line, None if self._has_ids else str(number), len(text))):
                if self.format == "lines":
                    self._fill(row, {"prompt": text.strip()}, fault)
                elif fault and not text:
                    raise RequestError(fault)
                elif self.has_requests:
                    _fill_request(row, _parse_object(text), fault)
                else:
                    self._fill(row, self._fields(_parse_object(text)), fault)
            yield row

    def _lines(self) -> Iterator[Line]:
        return (line for line in self.source.lines() if not line.blank)

    def _infer_format(self, top: list[Line]) -> str:
        """The format of a file with no known suffix. It refuses what may be a table, to avoid a silent misreading."""
        with contextlib.suppress(RequestError):
            if _is_request(_parse_object(top[0].text)):
                return "jsonl"
            raise BatchError(f"{self.source.name} begins with a JSON object. Give --input-format jsonl, or lines")
        for line in top[:5]:
            found = header_candidates(line, self._template.fields)
            if found and (line is top[0] or "\t" in found or {*_ID_FIELDS} & {*itertools.chain(*found.values())}):
                where = f"{self.source.name}, line {line.number}"
                raise BatchError(f"{where}: this could be a header or a prompt. Give --input-format csv, or lines")
        return "lines"

    def _first_objects(self, top: list[Line]) -> list[dict[str, Any]]:
        objects, faults = [], []
        for line in top:
            try:
                objects.append(_parse_object(line.text))
            except RequestError as error:
                faults.append(f"line {line.number}: {line.fault or error}")
        first = top[0].text.strip()
        if not objects or first in ("[", "{") or (first.startswith("[{") and first.endswith(",")):
            raise BatchError(
                f"{self.source.name}, {faults[0]}. JSON Lines has one whole object on each line. "
                "`jq -c .` makes that of indented objects, and `jq -c '.[]'` of an array"
            )
        return objects

    def _fields(self, given: dict[str, Any]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for name, value in given.items():
            key = field_key(name)
            if key in fields and key in (*self._template.fields, *self._id_fields):
                raise RequestError("is given twice", key)
            if value is not None:
                fields[key] = value
        return fields

    def _fill(self, row: Row, fields: dict[str, Any], fault: str) -> None:
        if name := next((name for name in self._id_fields if name in fields), None):
            row.id = _checked_id(fields[name].strip() if self.table else fields[name], name)
        elif self._needs_id:
            raise RequestError("is missing", self._id_fields[0])
        if fault:
            raise RequestError(fault)
        if self._template.text == "{prompt}" and isinstance(fields.get("prompt"), list | dict):
            raise RequestError("must be text. Send messages or token ids in OpenAI batch lines", "prompt")
        values = {key: _text(fields[key]) for key in self._template.fields if key in fields}
        row.prompt, row.cell_spans = self._template.fill(values), self._template.spans(values)
        row.chars = len(row.prompt)


@contextlib.contextmanager
def _recording_fault(row: Row) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        row.fault = error


def _is_comment(line: Line) -> bool:
    return line.text.lstrip().startswith(("#", "//"))


def _parse_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text.strip())
    except json.JSONDecodeError as error:
        raise RequestError(f"the line is not valid JSON: {error.msg} (column {error.colno})") from None
    except (RecursionError, ValueError):
        raise RequestError("the line is nested too deeply, or holds too long a number") from None
    if not isinstance(value, dict):
        raise RequestError("the line is not a JSON object")
    return value


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _checked_id(value: object, field: str) -> str | int:
    if isinstance(value, float) and value.is_integer():  # as pandas writes a column that has gaps
        return int(value)
    if not isinstance(value, str | int) or isinstance(value, bool):
        raise RequestError("must be a string or a whole number", field)
    return value


def _is_request(given: dict[str, Any]) -> bool:
    """Whether this is an OpenAI batch line. A `body` or a `url` alone may just be a data set's column."""
    url, has_body = str(given.get("url")), isinstance(given.get("body"), dict)
    return url.startswith("/v1/") or (has_body and ("custom_id" in given or url in _URLS))


def _fill_request(row: Row, given: dict[str, Any], fault: str) -> None:
    if given.get("custom_id") is not None:
        row.id = _checked_id(given["custom_id"], "custom_id")
    if fault:
        raise RequestError(fault)
    if stray := [key for key in given if key not in _REQUEST_KEYS and given[key] is not None]:
        raise RequestError("is not a field of a batch line. Options go in its body", stray[0][:100])
    if str(given.get("method") or "POST").strip().upper() != "POST":
        raise RequestError(f"must be POST, not {given['method']!r:.100}", "method")
    if given.get("url") not in _URLS:
        raise RequestError(f"must be one of {', '.join(_URLS)}, not {given.get('url')!r:.100}", "url")
    if not isinstance(body := given.get("body"), dict):
        raise RequestError("must be a JSON object", "body")
    if body.get("stream"):
        raise RequestError("is not possible in a batch", "stream")
    row.url, row.body = given["url"], body
