"""Runs `lm-eval` and `guidellm`, unchanged, against a server, and fails unless their results are right.

They are heavy, so install them apart, and name the folder that holds their commands:

    python -m venv /tmp/evaluators && /tmp/evaluators/bin/pip install 'lm-eval[api,hf]' guidellm
    python benchmarks/evaluators.py /tmp/evaluators/bin
"""

import argparse
import json
import math
import subprocess
import tempfile
from pathlib import Path

import octavo

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Peru": "Lima", "Kenya": "Nairobi", "Iceland": "Reykjavík"}
CAPITALS |= {"Australia": "Canberra", "Turkey": "Ankara", "Burkina Faso": "Ouagadougou"}
# One for each way in which `lm-eval` asks a model.
TASKS = {
    "multiple_choice": {"doc_to_choice": "cities", "doc_to_target": "place", "metric_list": ["acc", "acc_norm"]},
    "loglikelihood": {"doc_to_target": " {{city}}", "metric_list": ["perplexity", "acc"]},
    "loglikelihood_rolling": {"doc_to_target": "{{city}} is in {{country}}.", "metric_list": ["bits_per_byte"]},
    "generate_until": {
        "doc_to_target": " {{city}}",
        "generation_kwargs": {"until": [".", ","], "max_gen_toks": 8, "do_sample": False},
        "metric_list": ["exact_match"],
    },
}


def run(*command) -> None:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


def write_tasks(folder: Path) -> None:
    cities = list(CAPITALS.values())
    rows = ({"country": one, "city": cities[at], "cities": cities, "place": at} for at, one in enumerate(CAPITALS))
    (data := folder / "capitals.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for kind, own in TASKS.items():
        task = {"task": kind, "output_type": kind, "doc_to_text": "The capital city of {{country}} is", **own}
        task |= {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
        task["metric_list"] = [{"metric": name} for name in own["metric_list"]]
        (folder / f"{kind}.yaml").write_text(json.dumps(task))


def leaves(value) -> list:
    return [leaf for item in value for leaf in leaves(item)] if isinstance(value, list) else [value]


def evaluate(tools: Path, folder: Path, back_end: str, model_arguments: str) -> tuple[dict, list]:
    """The tasks' scores, and every response that went into them."""
    run(
        *(tools / "lm-eval", "run", "--model", back_end, "--model_args", model_arguments, "--device", "cpu"),
        *("--tasks", ",".join(TASKS), "--include_path", folder, "--batch_size", 8),
        *("--log_samples", "--output_path", output := folder / back_end),
    )
    [results] = (json.loads(path.read_text())["results"] for path in output.rglob("results_*.json"))
    scores = {(task, name): results[task][f"{name},none"] for task in TASKS for name in TASKS[task]["metric_list"]}
    lines = (line for path in sorted(output.rglob("samples_*")) for line in path.read_text().splitlines())
    return scores, leaves([json.loads(line)["resps"] for line in lines])


def check_lm_eval(tools: Path, folder: Path, model: str, url: str) -> None:
    write_tasks(folder)
    ours, responses = evaluate(tools, folder, "local-completions", f"model={model},base_url={url}/v1/completions")
    theirs, expected = evaluate(tools, folder, "hf", f"pretrained={model},dtype=float32")
    for (task, name), score in ours.items():
        print(f"{task:22} {name:14} Octavo {score:10.5f}   hf {theirs[task, name]:10.5f}")
        assert math.isclose(score, theirs[task, name], rel_tol=1e-4)
    different = [pair for pair in zip(responses, expected, strict=True) if pair[0] != pair[1]]
    gap = max((abs(float(one) - float(other)) for one, other in different), default=0)  # text must be the same
    print(f"{len(responses)} values in the responses; the largest difference is {gap:.1e}")
    assert gap < 1e-3


def check_guidellm(tools: Path, folder: Path, model: str, url: str) -> None:
    for route in ("/v1/chat/completions", "/v1/completions"):
        run(
            *(tools / "guidellm", "run", "--backend", f"kind=openai_http,target={url},request_format={route}"),
            *("--profile", "kind=concurrent,streams=4", "--constraint", "kind=max_requests,count=12"),
            *("--data", "kind=synthetic_text,prompt_tokens=32,output_tokens=16", "--disable-console"),
            *("--output", f"kind=json,path={(report := folder / 'guidellm.json')}"),
        )
        [benchmark] = json.loads(report.read_text())["benchmarks"]
        counts = [one["output_tokens"] for one in benchmark["requests"]["successful"]]
        print(f"guidellm, {route}: {len(counts)} answers, {len(benchmark['requests']['errored'])} errors")
        assert counts == [16] * 12


if __name__ == "__main__":
    checks = {"lm-eval": check_lm_eval, "guidellm": check_guidellm}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tools", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", choices=checks)
    arguments = parser.parse_args()
    with (
        octavo.serve(arguments.model, dtype="float32", port=0, log_level="warning") as client,
        tempfile.TemporaryDirectory() as folder,
    ):
        for name in [arguments.only] if arguments.only else checks:
            checks[name](arguments.tools, Path(folder), arguments.model, client.url)
