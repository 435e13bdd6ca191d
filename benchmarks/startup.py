"""Times a server's start against a bare `import torch`, and measures the memory of each of its processes.

    python benchmarks/startup.py HuggingFaceTB/SmolLM2-1.7B-Instruct --quantize int8

Unknown flags go to `octavo serve`. The first start finds the weight cache empty, and the later ones find it filled.
Each start is timed from the command to the first answer of `/health`, in turns with the import. Memory is read after
one answer of 128 tokens to a prompt of 128. PSS counts a shared page once, so its sum is what the server takes.
"""

import argparse
import json
import os
import re
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil

TOKENS = 128
POLL_S = 0.02


def time_import():
    """The wall time and the processor time. The interpreter's slow exit is not counted."""
    began_s = time.monotonic()
    process = subprocess.Popen([sys.executable, "-c", "import os, torch; os._exit(0)"])
    usage = os.wait4(process.pid, 0)[2]
    return time.monotonic() - began_s, usage.ru_utime + usage.ru_stime


def call(port, path, body=None):
    data = body and json.dumps(body).encode()
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request) as response:
        return json.load(response)


def wait_until_ready(server, port, log):
    while server.poll() is None:
        try:
            return call(port, "/health")
        except OSError:
            time.sleep(POLL_S)
    sys.exit(log.read_text())


def peak_bytes(process):
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])


def print_memory(actors):
    print(f"  {'MB':12}{'RSS':>8}{'PSS':>8}{'peak RSS':>10}{'CPU s':>8}")
    total_bytes = resident_bytes = 0
    for actor in actors:
        process = psutil.Process(actor["pid"])
        memory, cpu_s = process.memory_full_info(), sum(process.cpu_times()[:2])
        total_bytes, resident_bytes = total_bytes + memory.pss, resident_bytes + memory.rss
        sizes = f"{memory.rss / 1e6:8.0f}{memory.pss / 1e6:8.0f}{peak_bytes(process) / 1e6:10.0f}"
        print(f"  {actor['role']:12}{sizes}{cpu_s:8.2f}")
    weight_bytes = sum(actor.get("weight_bytes") or 0 for actor in actors)
    rest = f"{(total_bytes - weight_bytes) / 1e6:.0f} MB of live KV and all else"
    print(f"  {'all':12}{resident_bytes / 1e6:8.0f}{total_bytes / 1e6:8.0f}")
    print(f"  The PSS is {weight_bytes / 1e6:.0f} MB of weights, and {rest}")


def start(arguments, flags, folder):
    """Starts a server, reports on it and stops it. Returns the wall time and the processor time of its start."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-P", "-m", "octavo", "serve", arguments.model, "--port", str(port), *flags]
    variables = {"OCTAVO_WEIGHT_CACHE_FOLDER": str(folder / "weights"), "OCTAVO_RUN_DIR": str(folder / "run")}
    log, began_s = folder / "log", time.monotonic()
    with log.open("w") as file:
        server = subprocess.Popen(command, stderr=file, env=os.environ | variables)
    try:
        wait_until_ready(server, port, log)
        wall_s, actors = time.monotonic() - began_s, call(port, "/status")["actors"]
        cpu_s = sum(sum(psutil.Process(actor["pid"]).cpu_times()[:2]) for actor in actors)
        print(f"ready after {wall_s:.2f} s, and {cpu_s:.2f} s of processor time")
        for event in re.findall(r": (.* took [\d.]+ s|.*cached weights|.*copied to memory)", log.read_text()):
            print(f"  {event}")
        body = {"prompt": list(range(100, 100 + TOKENS)), "max_tokens": arguments.tokens, "ignore_eos": True}
        began_s = time.monotonic()
        call(port, "/v1/completions", body | {"temperature": 0})
        print(f"  the first answer took {time.monotonic() - began_s:.2f} s")
        print_memory(call(port, "/status")["actors"])
    finally:
        server.send_signal(signal.SIGQUIT)
        server.wait()
    return wall_s, cpu_s


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--repeats", type=int, default=3, help="the number of later starts")
    parser.add_argument("--tokens", type=int, default=TOKENS, help="the length of the answer")
    arguments, flags = parser.parse_known_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # The cache must lie on a disk, as it does in use.
    (parent := Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()).mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        print("The first start:", end=" ", flush=True)
        start(arguments, flags, Path(folder))
        imports, starts = [], []
        for _ in range(arguments.repeats):
            imports.append(time_import())
            print("A later start:", end=" ", flush=True)
            starts.append(start(arguments, flags, Path(folder)))
    for index, kind in enumerate(("wall time", "processor time") if starts else ()):
        own_s, bare_s = (statistics.median(one[index] for one in runs) for runs in (starts, imports))
        print(f"Median {kind}: {own_s:.2f} s, which is {own_s / bare_s:.2f} times `import torch` ({bare_s:.2f} s)")


if __name__ == "__main__":
    main()
