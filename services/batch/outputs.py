"""Encodes a row's result as JSON Lines or CSV. These are stored formats, which docs/batch.md describes."""

import csv
import io
import json
import re
from pathlib import Path
from typing import Any

from octavo.services.batch.answers import Answer, Choice
from octavo.services.batch.inputs import Row, RowReader
from octavo.services.batch.pooling import POOLED_FIELDS
from octavo.services.batch.source import BatchError
from octavo.services.serving.errors import status_code
from octavo.services.serving.openai.responses import error_body

FORMAT = 1
# Readers split lines at some of these, terminals obey others, and UTF-8 has no form for the rest.
_ESCAPED = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")
# Apostrophes before a formula's sign get one more too, so that a reader can always take one off.
_FORMULA = re.compile(r"'*(?:[\t\r]|[\s\x00-\x1f\u200b\ufeff]*[-=+@\uff0d\uff1d\uff0b\uff20])")
_NUMBER = re.compile(r"-\d+(?:\.\d+)?")


def _json(value: object) -> str:
    return _ESCAPED.sub(lambda found: f"\\u{ord(found[0]):04x}", json.dumps(value, ensure_ascii=False))


def as_text_cell(text: str) -> str:
    """Prevents CSV injection, by putting an apostrophe before a cell that a spreadsheet would run as a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _flat(row: Row, answer: Answer, choice: Choice) -> dict[str, Any]:
    generated = {
        "text": choice.text,
        "reasoning": choice.reasoning,
        "finish_reason": choice.finish_reason,
        "prompt_tokens": answer.prompt_tokens,
        "completion_tokens": answer.completion_tokens,
    }
    results = answer.pooled | {"prompt_tokens": answer.prompt_tokens} if answer.pooled else generated
    error = answer.error and f"line {row.line}: {answer.error}"
    return {"line": row.line, "id": row.id, "prompt": row.prompt, **results, "error": error}


class JsonLines:
    # What the file may begin with, and what each result ends with.
    openings, ending = (b'{"format": %d, "line": ' % FORMAT,), b"\n"

    def __init__(self, has_requests: bool) -> None:
        self._has_requests = has_requests

    def encode(self, row: Row, answer: Answer) -> bytes:
        record = _openai(row, answer) if self._has_requests else _flat(row, answer, answer.choices[0])
        return _json({"format": FORMAT, **record}).encode() + self.ending


def _openai(row: Row, answer: Answer) -> dict[str, Any]:
    status, body, summary = 200, answer.body, None
    if error := answer.error:
        status, body = status_code(error), error_body(error)
        summary = {"code": body["error"]["code"], "message": f"line {row.line}: {error}"}
    name = f"batch_req_{row.number}"
    response = {"status_code": status, "request_id": name, "body": body}
    return {"line": row.line, "id": name, "custom_id": row.id, "response": response, "error": summary}


class Csv:
    ending = b"\r\n"

    def __init__(self, has_requests: bool, delimiter: str) -> None:
        self._has_requests, self._delimiter = has_requests, delimiter
        # The columns depend on the model's task, which is not known until it has loaded.
        kinds = (Answer(), *(Answer(pooled=dict.fromkeys(names)) for names in POOLED_FIELDS.values()))
        self.openings = tuple(map(self._header, kinds))

    def encode(self, row: Row, answer: Answer) -> bytes:
        """A line for each choice. All text is quoted, since a spreadsheet may split at more than one delimiter."""
        writer = csv.writer(text := io.StringIO(), delimiter=self._delimiter, quoting=csv.QUOTE_NONNUMERIC)
        for choice in answer.choices:
            writer.writerow(map(_cell, self._values(row, answer, choice).values()))
        return (self._header(answer) if row.number == 1 else b"") + text.getvalue().encode(errors="replace")

    def _values(self, row: Row, answer: Answer, choice: Choice) -> dict[str, Any]:
        values = _flat(row, answer, choice)
        if self._has_requests:
            del values["prompt"]
            values["details"] = choice.details
        return values | {"format": FORMAT}

    def _header(self, answer: Answer) -> bytes:
        # Without a byte-order mark, Excel assumes a legacy encoding.
        return self._delimiter.join(self._values(Row(0, 0, None), answer, Choice())).encode("utf-8-sig") + self.ending


def _cell(value: Any) -> str | float:
    if isinstance(value, int | float):
        return value
    return _json(value) if value and isinstance(value, list | dict) else as_text_cell(value or "")


Output = JsonLines | Csv


def choose_output(path: Path, given: RowReader) -> Output:
    """Chooses the format by suffix. CSV keeps the input's semicolons, which the user's spreadsheet expects."""
    match path.suffix.lower():
        case ".csv":
            return Csv(given.has_requests, ";" if given.table and given.table.delimiter == ";" else ",")
        case ".tsv":
            return Csv(given.has_requests, "\t")
        case ".xlsx" | ".xls" | ".ods" | ".parquet" | ".gz" | ".zip":
            raise BatchError(f"{path}: results are written as .jsonl, .csv or .tsv")
    return JsonLines(given.has_requests)
