"""Runs every GPU test and benchmark, each within a time limit, and prints a table against the targets.

It uses random weights in the shapes of benchmarks/shapes/, and is sized for an 80 GB card. The tests marked `gpu`
download two small models. Set PYTHON to use an environment that already has Octavo. It has not yet run on a card.

The tests and `octavo doctor` run first and together, for as long as they need, while one-layer copies of the models
fill Triton's cache. Then each benchmark in gpu_parts.py has the card alone, and runs each workload once. Speed across
several cards is not measured. Your own tuning records are neither used nor changed.

The folder gets each part's JSON and log, and summary.txt at the end. The exit status is 1 if a part failed or ran out
of time. A missed target does not change it.

Most targets are ratios to mini-sglang, whose figures for an H100 and an H200 are recorded. To measure it on the same
card, give --peer a folder with a program named `run`, which gets ten minutes more. It is called as
`run qwen3-0.6b llama-3.1-8b`, and prints a line of tokens/s for each shape:

    {"shape": "llama-3.1-8b", "single": 154, "batch32": 3550, "mixed": 8391, "prefill": 39086}

Two other scripts help to explain a result: step_profile.py shows where a step's time goes, and replayed_drafts.py gives
the most that speculative decoding could gain.
"""

import argparse
import contextlib
import fnmatch
import importlib.util
import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from gpu_parts import LARGE, PARTS, PEER, REPLAYED, SMALL, T5, TUNE, Part, read, table

from octavo.protocol.host import usable_cores
from octavo.services.cli.console import print_table

ROOT = Path(__file__).resolve().parents[1]
OCTAVO, PYTEST = [sys.executable, "-m", "octavo"], [sys.executable, "-m", "pytest", "-q"]
# What a one-layer model or a process of tests may take of the card, and a KV cache that fits in that.
PROCESS_BYTES, SHARING = 8 << 30, ("--kv-cache-tokens", 131_072)
PEER_LIMIT_S, SHORTEST_PART_S, ENDING_S = 600, 10, 10
# A part's limit is for a run of ten minutes, and grows up to this many times in a longer one.
MOST_SCALE = 4
# With its limit and GPU memory, which cost some seconds each.
IN_FULL = ("8b", "0.6b")
TINY = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 256, "head_dim": 16, "num_attention_heads": 8}
TINY_T5 = {"vocab_size": 512, "d_model": 64, "d_ff": 128, "d_kv": 16, "num_heads": 4}


class Session:
    def __init__(self, folder: Path, patterns: list[str]) -> None:
        self.folder, self._patterns, self._lock = folder, patterns, threading.Lock()
        self.outcomes: dict[str, str] = read(folder, "outcomes")
        self.failed: list[str] = []
        self.interrupted = False

    def wants(self, name: str) -> bool:
        if self._patterns:
            return any(fnmatch.fnmatch(name, pattern) for pattern in self._patterns)
        return self.outcomes.get(name) != "done"

    def run(self, name: str, command: list, limit_s: float, stdout: str | None = None) -> None:
        began_s = time.monotonic()
        (self.folder / f"{name}.json").unlink(missing_ok=True)
        outcome = self.execute(name, command, limit_s, stdout)
        with self._lock:
            self.outcomes[name] = outcome
            self.failed += [name] * (outcome != "done")
            (self.folder / "outcomes.json").write_text(json.dumps(self.outcomes, indent=2))
            print(f"{name}: {outcome} ({time.monotonic() - began_s:.0f} s)", flush=True)

    def execute(self, name: str, command: list, limit_s: float, stdout: str | None = None) -> str:
        if limit_s <= 0 or self.interrupted:
            return "not run, for lack of time"
        with contextlib.ExitStack() as stack:
            log = stack.enter_context(open(self.folder / f"{name}.log", "w"))
            out = stack.enter_context(open(self.folder / stdout, "w")) if stdout else log
            print(*command, file=log, flush=True)
            process = psutil.Popen(list(map(str, command)), cwd=ROOT, stdin=subprocess.DEVNULL, stdout=out, stderr=log)
            try:
                status = process.wait(limit_s)
            except psutil.TimeoutExpired:
                end(process)
                return f"stopped at its limit of {limit_s:.0f} s"
        return f"FAILED, see {name}.log" if status else "done"


def end(process: psutil.Process) -> None:
    """With all that it started, since the next part needs the card's memory."""
    family = [process, *process.children(recursive=True)]
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    psutil.wait_procs(family, timeout=ENDING_S / 2)


def bench(part: Part, workloads: list[str], overrides: dict, *more: object) -> list:
    command = [*OCTAVO, "bench", ROOT / "benchmarks" / "shapes" / part.shape, "--random-weights", *part.flags.split()]
    command += ["--repeats", 1, "--log-level", "info", "--hf-overrides", json.dumps(overrides), *more]
    return command + [word for workload in workloads for word in ("--workload", workload)]


def one_layer(part: Part) -> dict:
    return {"num_layers": 1, "num_decoder_layers": 1} if part.shape == T5 else {"num_hidden_layers": 1}


def measuring(part: Part, folder: Path, rehearse: bool) -> list:
    if part.via == TUNE:
        return [*OCTAVO, "tune", ROOT / "benchmarks" / "shapes" / part.shape, *part.flags.split()]
    if part.via == REPLAYED:
        tiny = ["--workload", "cpu-single", "--settings", json.dumps({"hf_overrides": one_layer(part) | TINY})]
        script = [
            sys.executable,
            ROOT / "benchmarks" / "replayed_drafts.py",
            ROOT / "benchmarks" / "shapes" / part.shape,
        ]
        return [*script, "--output", folder / f"{part.name}.json", *(tiny if rehearse else [])]
    more = ["--via", part.via, "--output", folder / f"{part.name}.json", *["--quick"] * (part.name not in IN_FULL)]
    if not rehearse:
        return bench(part, list(part.workloads), {}, "--device", "cuda", *more)
    # A CPU refuses the trials, and keeps KV in FP8 only with torch's kernels.
    flags = part.flags.partition("--gpu-trial")[0].replace("--adapters 2000", "--adapters 40")
    flags += " --cpu-kernels torch" * ("--kv-cache-dtype" in flags)
    short = ["cpu-single" if name in ("single", "beams") else "cpu-batch" for name in part.workloads]
    short = [f"{name}-beams" if part.shape == T5 else name for name in short]
    tiny = one_layer(part) | (TINY_T5 if part.shape == T5 else TINY)
    return bench(part._replace(flags=flags), short, tiny, "--device", "cpu", *more)


def with_tuning(part: Part, folder: Path) -> list:
    """Only the parts that make or use a tuning see the run's records. None sees the user's own."""
    return ["env", f"OCTAVO_TUNING_DIR={folder / 'tuning'}"] if part.tuned_by or part.via == TUNE else []


def check_and_compile(session: Session, parts: list[Part], card_bytes: int, limit_s: float, rehearse: bool) -> None:
    """A model of one layer needs the same kernels as the whole, so starting each fills Triton's cache for later."""
    at_once = max(min(usable_cores() * 3 // 4, card_bytes // PROCESS_BYTES), 2)
    spread = ["-n", max(at_once // 2, 1), "--dist", "worksteal"] if importlib.util.find_spec("xdist") else []
    marked = sorted(path for path in (ROOT / "tests").rglob("test_*.py") if "mark.gpu\n" in path.read_text())
    engines = sorted(
        path for path in (ROOT / "tests/worker").glob("test_*.py") if "support.triton_kernels" in path.read_text()
    )
    chosen = "test_advance_and_record" if rehearse else "not kernels_compile_for"
    checks = {
        "doctor": [*OCTAVO, "doctor", "--json", "--device", "cpu" if rehearse else "cuda"],
        "gpu-tests": [*PYTEST, *spread, "-rA", "-m", "gpu", *marked],
        "kernel-tests": [*PYTEST, *spread, "-m", "not gpu", "-k", chosen, "tests/worker/kernels", *engines],
    }
    deadline_s = time.monotonic() + limit_s
    quick = [part for part in parts if "--adapters 2000" not in part.flags and part.via != TUNE]
    distinct = list({(part.shape, part.flags): part for part in quick}.values())

    def compile_for(part: Part) -> None:
        command = bench(part, ["cpu-single"], one_layer(part), "--device", "cuda", "--quick", *SHARING)
        if rehearse:
            command = bench(part, ["cpu-single"], one_layer(part) | TINY, "--device", "cpu", "--quick")
        session.execute(f"compiling-{part.name}", command, deadline_s - time.monotonic())

    with ThreadPoolExecutor(len(checks)) as checkers, ThreadPoolExecutor(max(at_once - 3, 1)) as compilers:
        jobs = [
            checkers.submit(session.run, name, command, limit_s, "doctor.json" if name == "doctor" else None)
            for name, command in checks.items()
            if session.wants(name)
        ]
        jobs += [compilers.submit(compile_for, part) for part in ([PARTS[0]] if rehearse and parts else distinct)]
        try:
            for job in jobs:
                job.result()
        except KeyboardInterrupt:
            session.interrupted = True
            raise


def run_peer(session: Session, peer: Path) -> None:
    session.run(PEER, [peer / "run", SMALL, LARGE], PEER_LIMIT_S, "peer.jsonl")
    lines = [json.loads(line) for line in (session.folder / "peer.jsonl").read_text().splitlines() if line[:1] == "{"]
    (session.folder / "peer.json").write_text(json.dumps({Path(line["shape"]).name: line for line in lines}, indent=2))


def smallest_card_bytes() -> int:
    query = ["nvidia-smi", "--query-gpu=memory.free", "--format=csv,noheader,nounits"]
    try:
        return min(map(int, subprocess.run(query, capture_output=True, check=True).stdout.split())) << 20
    except (OSError, subprocess.CalledProcessError, ValueError):
        sys.exit("error: nvidia-smi finds no card. --rehearse runs tiny models on the CPU")


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="benchmarks/gpu", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="for the results. Parts that are done there are not run again")
    parser.add_argument("--only", action="append", default=[], metavar="PATTERN", help="run these parts, done or not")
    parser.add_argument("--minutes", type=float, default=90, help="for all but the peer. Limits grow with it")
    parser.add_argument("--peer", type=Path, metavar="FOLDER", help="afterwards, run FOLDER/run")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with tiny models and short workloads")
    arguments, began_s = parser.parse_args(), time.monotonic()
    names = ["doctor", "gpu-tests", "kernel-tests", *(part.name for part in PARTS), PEER]
    if unknown := [pattern for pattern in arguments.only if not fnmatch.filter(names, pattern)]:
        parser.error(f"no part matches {unknown[0]!r}. These are: {', '.join(names)}")
    if arguments.peer and not (arguments.peer / "run").is_file():
        parser.error(f"{arguments.peer} has no program named run")
    card_bytes, folder = 0 if arguments.rehearse else smallest_card_bytes(), arguments.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()) and read(folder, "run") != {"rehearsal": arguments.rehearse}:
        parser.error(f"{folder} holds something other than the results of such a run")
    (folder / "run.json").write_text(json.dumps({"rehearsal": arguments.rehearse}))

    session, total_s = Session(folder, arguments.only), 60 * arguments.minutes
    parts = [part for part in PARTS if session.wants(part.name) and not (arguments.rehearse and part.via == TUNE)]
    os.environ["OCTAVO_TUNING_DIR"] = str(folder / "no-tuning")
    # A benchmark is worth nothing until these have passed, so they take all the time that they need.
    check_and_compile(session, parts, card_bytes, total_s - ENDING_S, arguments.rehearse)
    for part in parts:
        if part.tuned_by and session.outcomes.get(part.tuned_by) != "done":
            continue
        left_s = began_s + total_s - ENDING_S - time.monotonic()
        scale = min(max(arguments.minutes / 10, 1), MOST_SCALE)
        limit_s = min(part.limit_s * scale, left_s) if left_s > SHORTEST_PART_S else 0
        session.run(part.name, [*with_tuning(part, folder), *measuring(part, folder, arguments.rehearse)], limit_s)
    if arguments.peer and session.wants(PEER):
        run_peer(session, arguments.peer.resolve())

    with open(folder / "summary.txt", "w") as summary, contextlib.redirect_stdout(summary):
        if arguments.rehearse:
            print("A rehearsal. These figures say nothing of any card.")
        print_table(table(folder))
        for name in names:
            if (outcome := session.outcomes.get(name, "done" if name == PEER else "not run")) != "done":
                print(f"{name}: {outcome}")
    print(f"\n{(folder / 'summary.txt').read_text()}", end="")
    sys.exit(1 if session.failed else 0)


if __name__ == "__main__":
    main()
