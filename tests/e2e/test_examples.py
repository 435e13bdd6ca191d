"""Runs the commands of docs/examples/README.md, as they are written there."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from support.servers import OCTAVO

FOLDER = Path(__file__).parents[2] / "docs" / "examples"
COMMANDS = {file: line for line, file in re.findall(r"\[`(.+?)`\]\((.+?)\)", (FOLDER / "README.md").read_text())}
# The last of these needs three models, so tests/e2e/retrieval runs it.
OTHER_FILES = {"README.md", "summary.txt", "ask_the_manual.py"}
EXPECTED = {
    "conversation.py": r"(?s)is Paris\.\n> And of Italy\?\n.*Rome",
    "many_at_once.py": r"1, 2, 3,' 4, 5,'\nOnce upon a time.+\nrefused: max_new_tokens",
    "beams.py": r"(-\d\.\d{3} .+\n){3}",
    "structured.py": r"name='.*' continent='\w+'\nget_weather \{.*\}\nParis\n",
    "adapters.py": r"base: (.+)\ntrial: (?!\1\n).+\n",
    "openai_client.py": r"^The capital of France is Paris\.\n$",
    "reviews.csv": r'(?s)"r-101","Sum up this review of a kettle.*"r-102".*"r-103".*,"",1\n$',
    "requests.jsonl": r"(?s)is Paris\..* 4, 5,",
}


def test_every_example_is_listed_and_works(smol_server, tuned_server, tiny_adapter, tmp_path):
    assert {*COMMANDS} == {*EXPECTED} == {path.name for path in FOLDER.glob("*.*")} - OTHER_FILES
    shutil.copytree(FOLDER, tmp_path, dirs_exist_ok=True)
    runs = {}
    for file, line in COMMANDS.items():
        server = tuned_server if file == "adapters.py" else smol_server
        ours = {"demo": server.name, "FOLDER": tiny_adapter, "http://127.0.0.1:8000": server.url}
        program, *arguments = (ours.get(word, word) for word in shlex.split(line))
        start = OCTAVO if program == "octavo" else [sys.executable]
        runs[file] = subprocess.Popen([*start, *arguments], cwd=tmp_path, stdout=subprocess.PIPE, text=True)
    printed = {file: run.communicate()[0] for file, run in runs.items()}
    for file, run in runs.items():
        assert run.returncode == 0, file
        if not file.endswith(".py"):
            printed[file] = (tmp_path / shlex.split(COMMANDS[file])[3]).read_text()
        assert re.search(EXPECTED[file], printed[file]), printed[file]
    assert [json.loads(line)["error"] for line in printed["requests.jsonl"].splitlines()] == [None, None]
