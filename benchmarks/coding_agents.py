"""Has the Codex CLI and opencode each edit a file, against a model that follows a script.

Install them with `npm install --prefix FOLDER @openai/codex opencode-ai`, and give that folder. Each run has a
throw-away home and working folder, with telemetry, updates, model catalogues and sharing switched off.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import octavo
from support.scripted import call, save_agent_model, thought

BEFORE, AFTER, DONE = "colour: red\n", "colour: blue\n", "The colour is blue now."
PATCH = f"*** Begin Patch\n*** Update File: notes.txt\n@@\n-{BEFORE}+{AFTER}*** End Patch\n"
# The model's tokens are bytes, and the Codex CLI's first prompt has about 40,000.
CONTEXT_TOKENS = 65_536
# The Codex CLI offers its custom patch tool only to a model whose name it knows.
KNOWN_TO_CODEX = "gpt-5.5"


def turn(reasoning, name, **arguments):
    return [thought(reasoning), call(name, json.dumps(arguments)), "<end>"]


ANSWERS = {
    "hello": [DONE, "<end>"],
    "Edit by shell.": turn("sed will do.", "exec_command", cmd="sed -i s/red/blue/ notes.txt"),
    "Edit by patch.": turn("A patch will do.", "apply_patch", input=PATCH),
    "Read and edit.": turn("I read it first.", "read", filePath="notes.txt"),
    BEFORE.strip(): turn("Now I edit it.", "edit", filePath="notes.txt", oldString="red", newString="blue"),
}


def codex(url, model, task):
    settings = [
        *('model_provider="octavo"', 'model_providers.octavo.name="Octavo"'),
        f'model_providers.octavo.base_url="{url}/v1"',
        # A prefill that outlasts this fails the run, unless the stream is kept alive with events.
        *("model_providers.octavo.stream_idle_timeout_ms=1500", "model_providers.octavo.stream_max_retries=0"),
        *("analytics.enabled=false", "feedback.enabled=false", "check_for_update_on_startup=false"),
        *(f'otel.{name}="none"' for name in ("exporter", "metrics_exporter", "trace_exporter")),
        *(f"features.{name}=false" for name in ("apps", "plugins", "remote_plugin", "plugin_sharing")),
        *(f"features.{name}=false" for name in ("daemon_auto_start", "daemon_updates", "api_key_model_discovery")),
    ]
    flags = ["--skip-git-repo-check", "--sandbox", "workspace-write", "--model", model]
    return ["codex", "exec", *flags, *(f"--config={setting}" for setting in settings), task], {}


def opencode(url, package):
    provider = {"npm": package, "options": {"baseURL": f"{url}/v1", "apiKey": "unused"}}
    provider["models"] = {"local": {"limit": {"context": CONTEXT_TOKENS, "output": 8192}}}
    config = {"model": "octavo/local", "provider": {"octavo": provider}, "enabled_providers": ["octavo"]}
    config |= {"share": "disabled", "autoupdate": False}
    unwanted = ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS", "CLAUDE_CODE", "EXTERNAL_SKILLS")
    variables = {f"OPENCODE_DISABLE_{name}": "1" for name in unwanted}
    # It would otherwise install a package for plugins in the background.
    variables |= {"OPENCODE_CONFIG_CONTENT": json.dumps(config), "npm_config_offline": "true"}
    return ["opencode", "run", "--pure", "--title", "Edit", "Read and edit."], variables


def run(programs, command, variables):
    """Returns all that the agent printed, and the file afterwards."""
    with tempfile.TemporaryDirectory() as home:
        (folder := Path(home, "project")).mkdir()
        (notes := folder / "notes.txt").write_text(BEFORE)
        variables = variables | {"HOME": home, "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.run(command, cwd=folder, env=variables, timeout=600, **streams).stdout, notes.read_text()


def counters(url):
    text = urllib.request.urlopen(f"{url}/metrics").read().decode()
    names = ("vllm:request_success", "octavo_request_failures", "vllm:prompt_tokens", "vllm:prefix_cache_hits")
    return [sum(map(float, re.findall(rf"(?m)^{name}_total{{.*}} (\S+)", text))) for name in names]


def main(programs):
    settings = {"port": 0, "served_model_name": "local", "model_alias": [KNOWN_TO_CODEX], "log_level": "warning"}
    settings |= {"device": "cpu", "keep_alive_s": 0.3}
    with (
        tempfile.TemporaryDirectory() as folder,
        octavo.serve(save_agent_model(folder, ANSWERS, CONTEXT_TOKENS), **settings) as client,
    ):
        url, passed = client.url, []
        edited, overflowed = (DONE, AFTER), ("ran out of room in the model's context window", BEFORE)
        cases = {
            "Codex CLI, by its shell": (codex(url, "local", "Edit by shell."), edited),
            "Codex CLI, by its patch tool": (codex(url, KNOWN_TO_CODEX, "Edit by patch."), edited),
            "Codex CLI, told of an overflow": (codex(url, "local", "x" * CONTEXT_TOKENS), overflowed),
            "opencode, Responses": (opencode(url, "@ai-sdk/openai"), edited),
            "opencode, Messages": (opencode(url, "@ai-sdk/anthropic"), edited),
            "opencode, chat completions": (opencode(url, "@ai-sdk/openai-compatible"), edited),
        }
        print(f"{'':40}{'answered':>10}{'refused':>10}{'prompt':>10}{'cached':>10}")
        for name, (invocation, (words, content)) in cases.items():
            before, (printed, notes) = counters(url), run(programs, *invocation)
            passed.append(words in printed and notes == content)
            counts = "".join(f"{new - old:10,.0f}" for old, new in zip(before, counters(url), strict=True))
            print(f"{name:34}{'passed' if passed[-1] else 'FAILED'}{counts}", flush=True)
            if not passed[-1]:
                print(printed[-2000:])
    return 0 if all(passed) else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where npm installed the two programs")
    sys.exit(main(parser.parse_args().folder.resolve() / "node_modules" / ".bin"))
