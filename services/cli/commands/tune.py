"""`octavo tune`: runs the search, prints its findings and saves them."""

import os
from typing import Annotated, Any

from typer import Option

from octavo.protocol.config.settings import Settings, parse_settings
from octavo.protocol.config.tuning import save_tuning
from octavo.protocol.errors import OctavoError
from octavo.services.cli.console import print_table
from octavo.services.cli.settings_flags import Model
from octavo.services.tune.search import Search

# The settings that decide which kernels run. The rest of a configuration file is for `serve`.
_KERNEL_SETTINGS = (
    *("model", "revision", "hf_overrides", "device", "dtype", "quantize", "kv_cache_dtype", "tensor_parallel"),
    *("max_length", "max_sequences", "step_tokens", "memory_fraction", "kv_cache_tokens", "enforce_eager"),
    *("lora", "lora_folder", "lora_slots", "max_lora_rank", "model_impl", "pipeline_parallel", "pipeline_partition"),
)
OTHER_SETTINGS = tuple(name for name in Settings.__struct_fields__ if name not in _KERNEL_SETTINGS)
_MAX_DEFAULT_JOBS = 4
_FAULT_CHARS = 300


def tune(
    model: Model = "",
    jobs: Annotated[
        int | None, Option(min=1, help="Processes that compile tiles side by side. By default up to 4.")
    ] = None,
    **settings: Any,
) -> None:
    """Check and time each fast path on this GPU, and remember the winners for `octavo serve`."""
    from octavo.services.cli.progress import Progress

    checked = parse_settings({"model": model, **settings})
    with Progress() as progress:

        def show(stage: str, done: int, total: int) -> None:
            text = f"{stage} ({done} of {total})" if total > 1 else stage
            progress.update(text, done, total, always_log=done <= 1)

        search = Search(checked, jobs or min(max((os.cpu_count() or 1) // 2, 1), _MAX_DEFAULT_JOBS), show)
        search.run()
    if search.tile_results:
        print_table(_tile_table(search))
    for name, fault in sorted(search.failed_tiles.items()):
        print(f"FAILED {name}: {_one_line(fault)}")
    print()
    print_table(_path_table(search))
    try:
        save_tuning(search.target, search.tuning)
    except OSError as error:
        raise OctavoError(f"cannot write {search.target.path}: {error.strerror}. Set OCTAVO_TUNING_DIR") from None
    print(f"\nSaved in {search.target.path}. `octavo serve` now uses it for this model on {search.target.card}.")


def _tile_table(search: Search) -> list[list[str]]:
    """The tiles that beat the default on their own."""
    rows = [["LAYER", "TOKENS", "BEST TILE", "DEFAULT µs", "BEST µs", ""]]
    for one in search.tile_results:
        shape, verdict = one.choice.shape, "kept" if one.choice in search.tuning.tiles else "not kept"
        layer = f"{shape.weights} {shape.rows} x {shape.inputs}"
        rows.append([layer, str(one.choice.tokens), one.name, f"{one.default_us:.1f}", f"{one.us:.1f}", verdict])
    return rows


def _path_table(search: Search) -> list[list[str]]:
    """Milliseconds for each kind of step. Each row includes the rows above it that were kept."""
    steps = list(search.path_results[0].step_ms)
    rows = [["PATH", *(f"{step.upper()} ms" for step in steps), ""]]
    for one in search.path_results:
        times = [f"{one.step_ms[step]:.2f}" if one.step_ms else "-" for step in steps]
        rows.append([one.name, *times, _one_line(one.verdict)])
    return rows


def _one_line(text: str) -> str:
    return " ".join(text.split())[:_FAULT_CHARS]
