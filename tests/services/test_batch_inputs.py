import contextlib
import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo.protocol import limits
from octavo.services.batch.inputs import RowReader
from octavo.services.batch.source import BatchError, InputFile
from octavo.services.batch.templates import Template

TABLE = 'id,prompt\n007,"Zoë, ""hi"""\nb,"two\nlines; here"\n'
ROWS = [("007", 'Zoë, "hi"'), ("b", "two\nlines; here")]
REQUEST = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "Zoë"}}
SAVED = {
    "clean": str.encode,
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16, big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "UTF-16, no BOM": lambda text: text.encode("utf-16-le"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "no last newline": lambda text: text[:-1].encode(),
    "blank lines": lambda text: f"\n \n{text}\t\n\n\x1a".encode(),
    "a fence": lambda text: f"```text\n{text}```\n".encode(),
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")

    def read(name, content, template=None, id_column=None, file_format=None, encoding=None):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        with contextlib.closing(InputFile(folder / name, encoding)) as source:
            rows = list(RowReader(source, file_format, Template(template), id_column).rows())
        assert [row.number for row in rows] == list(range(1, len(rows) + 1))
        return [(row.id, f"line {row.line}: {row.fault}" if row.fault else row.body or row.prompt) for row in rows]

    return read


@pytest.mark.parametrize("how", SAVED)
def test_each_kind_of_file_reads_the_same_however_it_was_saved(read, how):
    save = SAVED[how]
    assert read("a.csv", save(TABLE)) == ROWS
    assert read("a.txt", save("Zoë, hi\n# two\u2028lines\n")) == [("1", "Zoë, hi"), ("2", "# two\u2028lines")]
    assert read("a.jsonl", save(json.dumps(REQUEST, ensure_ascii=False) + "\n")) == [("a", {"prompt": "Zoë"})]
    assert read("a.jsonl", save('// note\n{"ID": 7.0, "Prompt": " Zoë "}\n')) == [(7, " Zoë ")]


@pytest.mark.parametrize(
    "text",
    [
        'id;prompt\n007;"Zoë, ""hi"""\nb;"two\nlines; here"\n',
        'id\tprompt\n007\tZoë, "hi"\nb\t"two\nlines; here"\n',
        'sep=;\nid;prompt;;\n007;"Zoë, ""hi""";;\n;;;\nb;"two\nlines; here";;\n',
        f'Prompts for March,\n"Exported, at last",\n,\n{TABLE}',
        TABLE.replace("id,prompt", " ID , PROMPT\xa0"),
        TABLE.replace("id,prompt", '"Custom ID","Prompt",notes'),
        'id, prompt\n007 , "Zoë, ""hi"""  \nb, "two\nlines; here" \n',
        'id,prompt\n007,"Zoë, ""hi"""\n\ufeffid,prompt\nb,"two\nlines; here"\n',
        ',prompt,id\n0,"Zoë, ""hi""",007\n1,"two\nlines; here",b\n',
    ],
)
def test_a_table_reads_the_same_in_any_layout(read, text):
    assert read("a.csv", text) == ROWS


def test_a_single_column_keeps_its_commas_and_semicolons(read):
    rows = read("a.csv", 'Prompt\none, two; three\n"four, five"\nprompt\n')
    assert rows == [("1", "one, two; three"), ("2", "four, five"), ("3", "prompt")]


@settings(max_examples=60)
@given(
    st.lists(st.text(" a,;\t|\"\n'é\u2028\0\\", max_size=8).map(lambda text: f"<{text}>"), min_size=1, max_size=4),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_whatever_a_csv_writer_saves_is_read_back(read, prompts, delimiter, quoting, encoding):
    rows = [(str(number), prompt) for number, prompt in enumerate(prompts)]
    csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows([("id", "prompt"), *rows])
    assert read("a.csv", text.getvalue().encode(encoding)) == rows


def test_a_bad_row_of_a_table_spoils_no_other(read):
    rows = read("a.csv", b'id,prompt\na,"open\nb,fine\nc,one, two\nd,\ne,caf\xe9\nf,"x" y\ng,"last"\nh,"never\ni,end\n')
    assert [(name, text[:28]) for name, text in rows] == [
        ("a", "line 2: a quoted cell is not"),
        ("b", "fine"),
        ("c", "line 4: the row has 3 cells,"),
        ("d", "line 5: prompt: is empty"),
        ("e", "line 6: the line is not utf-"),
        ("f", "line 7: a quoted cell is not"),
        ("g", "last"),
        ("h", "line 9: a quoted cell is not"),
        ("i", "end"),
    ]
    assert read("a.csv", b"prompt\ncaf\xe9\n", encoding="cp1252") == [("1", "café")]


@pytest.mark.parametrize(
    ("line", "name", "reason"),
    [
        ('{"custom_id": "x", ', None, "the line is not valid JSON"),
        ("[1]", None, "the line is not a JSON object"),
        pytest.param("[" * 100_000, None, "the line is nested too deeply", id="deep"),
        (json.dumps(REQUEST | {"custom_id": [1]}), None, "custom_id: must be a string"),
        (json.dumps(REQUEST | {"url": "/v1/moderations"}), "a", "url: must be one of /v1/chat/completions,"),
        (json.dumps(REQUEST | {"method": "GET"}), "a", "method: must be POST, not 'GET'"),
        (json.dumps(REQUEST | {"temperature": 0}), "a", "temperature: is not a field of a batch line"),
        (json.dumps(REQUEST | {"body": "hi"}), "a", "body: must be a JSON object"),
        (json.dumps(REQUEST | {"body": {"stream": True}}), "a", "stream: is not possible"),
    ],
)
def test_a_bad_request_line_spoils_no_other(read, line, name, reason):
    bad, good = read("a.jsonl", f"\n{line}\n{json.dumps(REQUEST)}\n")
    assert (bad[0], good) == (name, ("a", {"prompt": "Zoë"}))
    assert bad[1].startswith(f"line 2: {reason}")


def test_a_row_past_the_limit_spoils_no_other(read, monkeypatch):
    monkeypatch.setattr(limits, "BATCH_ROW_CHARS", 20)
    rows = read("a.txt", f"{'x' * 20}\n{'x' * 21}\nlast")
    assert [text for _, text in rows] == [
        "x" * 20,
        "line 2: the line is longer than the limit of 20 characters",
        "last",
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,question\n1,hi\n", r"no header with .*\(prompt\): it begins 'id,question'.*--template"),
        ("a.csv", "prompt,Prompt\na,b\n", "line 1: 2 columns are called 'prompt'"),
        ("a.csv", "id,custom_id,prompt\n1,2,a\n", "custom_id and id. Choose one with --id-column"),
        ("a.csv", "prompt,a;prompt\n", "could be parted by ',' or by ';'"),
        ("a.csv", "Prompt\nid,prompt\n1,a\n", "line 1: this or line 2 could be the header"),
        ("a.txt", "中a".encode("utf-16-le"), "--encoding utf-16-le"),
        ("a.csv", TABLE.encode("utf-16")[:-1], "cannot be read as utf-16: .*truncated"),
        ("a.csv", b"PK\3\4", "is a workbook"),
        pytest.param("a.csv", "id,prompt\n" + 'a","b\n' * 200, "many quotes that never close", id="quotes"),
        ("a.txt", "id\tprompt\n1\ta\n", "line 1: this could be a header or a prompt. Give --input-format"),
        ("a.txt", '{"prompt": "a"}\n', "begins with a JSON object. Give --input-format"),
        ("a.json", json.dumps([REQUEST]), "one whole object on each line"),
        ("a.json", json.dumps(REQUEST, indent=2), "one whole object on each line"),
        ("a.txt", "\n\n", "is empty"),
    ],
)
def test_an_ambiguous_file_is_refused_with_the_cause(read, name, content, message):
    with pytest.raises(BatchError, match=message):
        read(name, content)


def test_flags_settle_what_is_ambiguous(read):
    assert read("a.txt", "id\tprompt\n1\ta\n", file_format="csv") == [("1", "a")]
    assert read("a.csv", "prompt\na\n", file_format="lines") == [("1", "prompt"), ("2", "a")]
    assert read("a.csv", "id,custom_id,prompt\n1,2,a\n", id_column="ID") == [("1", "a")]
    assert read("a.csv", TABLE.encode("utf-16-le"), encoding="utf-16-le") == ROWS


def test_a_template_takes_fields_by_name_and_leaves_other_braces_alone(read, tmp_path):
    template = 'Say {Full name} as {"a": {"n": {n}}}, {{n}}'
    assert read("a.csv", "full_name,n\n{n},2\n", template) == [("1", 'Say {n} as {"a": {"n": 2}}, {n}')]
    (tmp_path / "saved").write_bytes(b"\xef\xbb\xbfOne\r\n{n}\r\n")
    rows = read("a.jsonl", '{"n": [1]}\n{"m": 1}\n', str(tmp_path / "saved"))
    assert rows == [("1", "One\n[1]"), ("2", "line 2: n: is missing")]
    assert "must be text" in read("a.jsonl", '{"prompt": [{"role": "user"}]}')[0][1]
    with pytest.raises(BatchError, match="is not a file, and has no field"):
        Template("missing.txt")
    with pytest.raises(BatchError, match="plain lines have no columns"):
        read("a.txt", "hi\n", "{text}")
