"""`octavo bench`. Results are printed and saved as they come, so an interrupted run keeps them."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import uvloop
from typer import Argument, Option

from octavo.protocol.errors import OctavoError, writing
from octavo.services.bench import report
from octavo.services.cli.console import print_table
from octavo.services.cli.settings_flags import flag_name

# Where `bench` differs from `serve`. Workloads ignore EOS, so a model may loop, which prompt lookup would reward.
DEFAULT_SETTINGS: dict[str, Any] = {"log_level": "warning", "model_defaults": False, "speculate": "off"}
_DEFAULT_REPEATS, _DEFAULT_DURATION_S = 2, 30.0

Model = Annotated[str, Argument(help="A hub id or folder; with --url, its name there.", envvar="OCTAVO_MODEL")]


@dataclass(frozen=True)
class _Results:
    """Where results are printed and saved."""

    as_json: bool
    output: Path | None

    def print_rows(self, rows: list[list[str]], widths: tuple[int, ...]) -> None:
        print_table(rows, sys.stderr if self.as_json else sys.stdout, widths)

    def save(self, measured: report.Measured) -> None:
        if self.output:
            with writing(self.output, OctavoError):
                self.output.write_text(report.as_json(measured) + "\n")

    def show_point(self, plot: Callable[[report.Curve], None] | None, curve: report.Curve) -> None:
        """Prints the curve's latest point, and saves and plots the curve so far."""
        header = [report.POINT_HEADER] if len(curve.points) == 1 else []
        self.print_rows([*header, report.point_row(curve.points[-1])], report.POINT_WIDTHS)
        self.save(curve)
        if plot:
            plot(curve)

    def finish(self, benchmark: report.Benchmark) -> None:
        self.save(benchmark)
        if not self.as_json:
            print_table(report.as_rows(benchmark))
            if benchmark.device:
                print(f"\n{benchmark.device}")
            print(f"note: {report.speculation_note(benchmark.speculate, benchmark.workloads)}", file=sys.stderr)


def bench(
    model: Model,
    workload: Annotated[list[str] | None, Option(help="May be repeated. By default, those for the device.")] = None,
    via: Annotated[str | None, Option(help="sdk, the default, or http.")] = None,
    repeats: Annotated[int | None, Option(min=1, help="The fastest run is reported. By default 2.")] = None,
    quick: Annotated[bool, Option("--quick", help="Leave out the limit and GPU memory, which take seconds.")] = False,
    adapters: Annotated[int, Option(min=0, help="Make this many random adapters, and give each request one.")] = 0,
    adapter_rank: Annotated[int | None, Option(min=1, help="Their rank. By default 16.")] = None,
    adapter_layers: Annotated[str | None, Option(help="As in q_proj,v_proj. By default, every linear layer.")] = None,
    random_layout: Annotated[
        str | None,
        Option(help="Quantise the random weights: awq, gptq8, fp8, mxfp4, nvfp4, or a GGUF type such as q4_k."),
    ] = None,
    rate: Annotated[list[float] | None, Option(help="Send this many requests a second. May be repeated.")] = None,
    duration_s: Annotated[float | None, Option(help="How long each rate lasts. By default 30.")] = None,
    url: Annotated[str | None, Option(help="Load this OpenAI-style server, and start none.")] = None,
    api_key: Annotated[str | None, Option(help="Its bearer token.")] = None,
    api_key_file: Annotated[Path | None, Option(help="A file that holds it, which keeps it out of `ps`.")] = None,
    plot: Annotated[Path | None, Option(help="Draw latency against throughput in this SVG.", dir_okay=False)] = None,
    compare: Annotated[list[Path] | None, Option(help="Also draw an earlier --output. May be repeated.")] = None,
    control_plane: Annotated[bool, Option("--control-plane", help="Measure all but the workers instead.")] = False,
    scale: Annotated[float, Option(min=0.001, help="With that, multiplies the amount of work.")] = 1.0,
    as_json: Annotated[bool, Option("--json", help="Print JSON, not a table.")] = False,
    output: Annotated[Path | None, Option(help="Also write the JSON to this file.", dir_okay=False)] = None,
    **settings: Any,
) -> None:
    """Measure throughput, latency and memory, through the real actors or against any server."""
    from octavo.services.bench import arrivals, roofline, runs, variations, workloads

    variation = variations.Variation(adapters, adapter_rank, adapter_layers, random_layout)
    _refuse("needs --control-plane", not control_plane, scale=scale != 1)
    _refuse("needs --url", url is None, api_key=api_key, api_key_file=api_key_file)
    _refuse("needs --rate", not rate, duration_s=duration_s is not None)
    _refuse("needs --rate or --url", not rate and url is None, plot=plot)
    _refuse("needs --plot", not plot, compare=compare)
    _refuse("cannot go with --api-key", api_key, api_key_file=api_key_file)
    for path in filter(None, (output, plot)):
        if not path.parent.is_dir():
            raise OctavoError(f"cannot write {path}, since {path.parent} is not a folder")

    results = _Results(as_json, output)
    measured: report.Measured
    if control_plane:
        unused = {"workload": workload, "via": via == "http", "repeats": repeats, "quick": quick, **vars(variation)}
        _refuse("cannot go with --control-plane, which has workloads of its own", True, rate=rate, url=url, **unused)
        measured = uvloop.run(_measure_control_plane(model, settings, scale, results))
    elif rate or url is not None:
        unused = {"via": via not in (None, "http"), "repeats": repeats, "quick": quick}
        _refuse("cannot go with --rate or --url, which run once through HTTP and give no limit", True, **unused)
        given = {name: True for name, value in settings.items() if (name, value) not in [*DEFAULT_SETTINGS.items()]}
        _refuse("cannot go with --url, which starts no deployment", url is not None, **vars(variation), **given)
        seconds = _DEFAULT_DURATION_S if duration_s is None else duration_s
        load = arrivals.Load(workloads.named(workload or []), rate or [], seconds)
        key = api_key_file.read_text("utf-8-sig", "replace").strip() if api_key_file else api_key
        show = partial(results.show_point, _plotter(plot, compare or []) if plot else None)
        if url is None:
            measured = uvloop.run(arrivals.load_octavo(model, settings, variation, load, show))
        else:
            measured = uvloop.run(arrivals.load_url(url, key, model, load, show))
        for note in measured.notes:
            print(f"note: {note}", file=sys.stderr)
    else:
        how = (workload or [], via or "sdk", repeats or _DEFAULT_REPEATS, variation)
        measured = uvloop.run(runs.run_benchmark(model, settings, *how, show=results.save, quick=quick))
        if not quick:
            roofline.add_roofline(measured, variation.settings(settings))
        results.finish(measured)
    if as_json:
        print(report.as_json(measured))
    if isinstance(measured, report.Curve) and all(point.failed == point.requests for point in measured.points):
        raise OctavoError("every request failed")


async def _measure_control_plane(
    model: str, settings: dict[str, Any], scale: float, results: _Results
) -> list[report.Measurement]:
    from octavo.services.bench.control_plane import measure

    measurements = []
    async for measurement in measure(model, settings, scale):
        measurements.append(measurement)
        results.print_rows([report.measurement_row(measurement)], report.MEASUREMENT_WIDTHS)
        results.save(measurements)
    return measurements


def _refuse(why: str, applies: object, /, **options: object) -> None:
    """If `applies`, refuses the first of the options that was given."""
    if applies and (given := [name for name, value in options.items() if value]):
        raise OctavoError(f"{flag_name(given[0])} {why}")


def _plotter(svg: Path, compared: list[Path]) -> Callable[[report.Curve], None]:
    """Returns a function that plots a curve beside the earlier ones. Whatever could prevent that is checked now."""
    earlier = list(map(report.read_curve, compared))
    for curve, path in zip(earlier, compared, strict=True):  # the file's name may be all that tells two runs apart
        curve.server += f" ({path.name})"
    try:
        from octavo.services.bench.plot import COLOURS, save_svg
    except ImportError as error:
        raise OctavoError(f"--plot needs matplotlib. Install the extra [plot] ({error})") from None
    if len(earlier) >= len(COLOURS):
        raise OctavoError(f"--compare may be given {len(COLOURS) - 1} times")

    def plot(curve: report.Curve) -> None:
        with writing(svg, OctavoError):
            save_svg([curve, *earlier], svg)

    return plot
