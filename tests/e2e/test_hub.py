"""Loading by hub id, through the real `huggingface_hub`, from a stand-in hub on loopback."""

import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from support.adapters import KINDS, peft_tokens, save_adapter
from support.models import make_model, reference_tokenizer, reference_tokens
from support.servers import command

COMMIT = "1" * 40


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        if self.path.startswith("/api/models/org/on-main/tree/"):
            listing = [{"type": "file", "path": one.name, "size": 0, "oid": ""} for one in self.server.folder.iterdir()]
            return self.reply(200, {}, json.dumps(listing).encode())
        repository, _, rest = self.path.partition("/resolve/")
        revision, _, name = rest.partition("/")
        path = self.server.folder / name
        if repository == "/org/gated" and self.headers["Authorization"] != "Bearer hf_test":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        if repository not in ("/org/gated", "/org/open", "/org/on-main"):
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        if revision not in ("main" if repository == "/org/on-main" else "v2", COMMIT):
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if not path.is_file():
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        content = path.read_bytes()
        self.reply(200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(content).hexdigest()}, content)

    do_GET = do_HEAD

    def reply(self, code, headers, content=b""):
        self.send_response(code)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET" and code == 200:
            self.server.downloads.append(self.path.partition("/resolve/")[2].partition("/")[2])
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny, tmp_path):
    """Its one model has sharded safetensors, a `.bin` copy, and code that must not run."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.downloads = shutil.copytree(tiny, tmp_path / "repository"), []
        (server.folder / "model.safetensors").unlink()
        make_model(max_position_embeddings=16384).save_pretrained(server.folder, max_shard_size="400KB")
        (server.folder / "pytorch_model.bin").write_bytes(b"the other format")
        (server.folder / "custom.py").write_text("raise SystemExit('repository code ran')")
        config = json.loads((server.folder / "config.json").read_text())
        config["auto_map"] = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
        (server.folder / "config.json").write_text(json.dumps(config))
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "home")}
        env |= {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_TOKEN": "", "HF_HUB_OFFLINE": "0", "OCTAVO_DEVICE": "cpu"}
        server.generate = lambda model, *flags, **more: command(
            "generate", model, "hi", "--max-new-tokens", 5, *flags, env=env | more
        )
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_gated_revision_downloads_one_format_once_and_then_starts_offline(hub, tiny):
    tokenizer = reference_tokenizer(tiny)
    expected = tokenizer.decode(reference_tokens(tiny, tokenizer.encode("hi"), 5)) + "\n"
    run = hub.generate("org/gated", "--revision", "v2", "--tensor-parallel", 2, HF_TOKEN="hf_test")
    assert run.stdout == expected, run.stderr
    assert "downloading weight file 1 of" in run.stderr
    assert re.search(r"downloading model-\S+: 0.0 of 0.\d MB", run.stderr)
    weights = sorted(name for name in hub.downloads if Path(name).suffix != ".json")
    assert weights == sorted(path.name for path in hub.folder.glob("*.safetensors"))

    assert hub.generate("org/gated", "--revision", "v2", HF_HUB_OFFLINE="1").stdout == expected
    hub.shutdown()
    hub.server_close()
    assert hub.generate("org/gated", "--revision", "v2").stdout == expected


def test_an_adapter_comes_from_the_hub_by_its_id(hub, tiny):
    folder, tokenizer = save_adapter(tiny, hub.folder, **KINDS["rank 5, all linear"]), reference_tokenizer(tiny)
    run = hub.generate(tiny, "--lora", "mine=org/on-main")
    assert run.stdout == tokenizer.decode(peft_tokens(tiny, folder, tokenizer.encode("hi"), 5)) + "\n", run.stderr
    assert sorted(hub.downloads) == ["adapter_config.json", "adapter_model.safetensors"]


def test_a_layout_that_cannot_run_is_named_and_none_of_its_weights_are_downloaded(hub):
    run = hub.generate(
        "org/open", "--revision", "v2", "--hf-overrides", '{"quantization_config": {"load_in_8bit": true}}'
    )
    assert "quantised with bitsandbytes" in run.stderr.splitlines()[-1]
    (hub.folder / "config.json").rename(hub.folder / "model.Q4_K_M.gguf")
    assert "GGUF format" in hub.generate("org/on-main").stderr.splitlines()[-1]
    assert all(name.endswith(".json") for name in hub.downloads if name)


@pytest.mark.parametrize(
    ("model", "env", "cause"),
    [
        ("org/gated", {}, "it is gated"),
        ("org/open", {}, "no revision"),
        ("org/typo", {}, "neither a folder nor a hub model"),
        ("org/open", {"HF_HUB_OFFLINE": "1"}, "not in the local cache"),
        ("./no/such/folder", {}, "is not a folder"),
    ],
)
def test_a_model_that_cannot_be_had_is_explained(hub, model, env, cause):
    run = hub.generate(model, **env)
    assert run.returncode == 1
    assert cause in run.stderr.splitlines()[-1]
    assert "Traceback" not in run.stderr
