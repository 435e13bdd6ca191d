"""Shows that `octavo batch` needs no more memory for ten times the rows, and that it keeps the engine full.

Each kind of input runs against a deployment of its own, with fake workers. The exit status is 1 if a result is missing
or out of order, or if the command's peak or the deployment's memory grows by over 5%.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import octavo

MOST_GROWTH = 1.05
KINDS = {"openai": ("in.jsonl", "out.jsonl"), "csv": ("in.csv", "out.csv"), "lines": ("in.txt", "out.jsonl")}
# A child's peak starts from its parent's size, so the command is started by a small process.
PEAK = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))"""


def save_model(folder):
    """A configuration, and a tokenizer with a token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    (folder / "config.json").write_text('{"vocab_size": 256, "max_position_embeddings": 2048}')


def write_rows(path, kind, count):
    with path.open("w") as file:
        file.write("id,prompt\n" * (kind == "csv"))
        for number in range(1, count + 1):
            prompt = f"Review {number} of {count}: it arrived on time and works as described. Is the customer happy?"
            request = {"custom_id": str(number), "url": "/v1/completions", "body": {"prompt": prompt}}
            print({"openai": json.dumps(request), "csv": f"{number},{prompt}", "lines": prompt}[kind], file=file)


def is_whole(path, count):
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file)
        ids = [int(row.get("custom_id", row["id"])) for row in rows if not row["error"]]
    return ids == list(range(1, count + 1))


def measure(client, kind, count, new_tokens):
    with tempfile.TemporaryDirectory() as folder:
        source, out = (Path(folder, name) for name in KINDS[kind])
        write_rows(source, kind, count)
        command = ["-m", "octavo", "batch", source, out, "--name", client.name, "--max-new-tokens", str(new_tokens)]
        started_s, running = time.monotonic(), []
        with subprocess.Popen([sys.executable, "-c", PEAK, sys.executable, *command], stdout=subprocess.PIPE) as run:
            while run.poll() is None:
                running.append(client.status()["running"])
                time.sleep(0.05)
            peak_bytes = int(run.stdout.read())
        wall_s = time.monotonic() - started_s
        busy = [place for place, sequences in enumerate(running) if sequences] or [0]
        actors = [psutil.Process(actor["pid"]) for actor in client.status()["actors"]]
        return {
            "input": kind,
            "rows": count,
            "whole": is_whole(out, count),
            "batch_peak_mb": round(peak_bytes / 1e6, 1),
            "deployment_mb": round(sum(actor.memory_info().rss for actor in actors) / 1e6, 1),
            "rows_per_s": round(count / wall_s),
            "mean_running": round(sum(running) / (busy[-1] - busy[0] + 1), 1),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs=2, default=[10_000, 100_000])
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=[*KINDS])
    parser.add_argument("--new-tokens", type=int, default=4)
    parser.add_argument("--step-ms", type=float, default=0, help="Slows the workers, so that they set the pace.")
    arguments, good = parser.parse_args(), True
    with tempfile.TemporaryDirectory() as model:
        save_model(Path(model))
        for kind in arguments.kinds:
            # The smaller run fills a cache of this size, so that the index of its pages has stopped growing.
            settings = {"fake_step_ms": arguments.step_ms, "kv_cache_tokens": 1 << 17, "log_level": "warning"}
            with octavo.serve(model, fake_workers=True, **settings) as client:
                few, many = (measure(client, kind, count, arguments.new_tokens) for count in arguments.rows)
            print(json.dumps(few), json.dumps(many), sep="\n", flush=True)
            is_level = all(many[key] <= MOST_GROWTH * few[key] for key in ("batch_peak_mb", "deployment_mb"))
            good = good and few["whole"] and many["whole"] and is_level
    sys.exit(not good)


if __name__ == "__main__":
    main()
