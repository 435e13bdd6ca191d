"""Latency against throughput, as an SVG that needs nothing else."""

import html
import math
from collections.abc import Iterator

from octavo.services.bench.report import Curve, Percentiles, Point

# They stay apart for readers who are colour-blind.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_PANELS = {"first_token_ms": "Time to the first token, ms", "per_token_ms": "Time for each later token, ms"}
_LEFT, _TOP, _WIDTH, _HEIGHT, _GAP, _LINE = 64, 44, 400, 280, 88, 20
_LABEL_CHARS = 120


def draw(curves: list[Curve]) -> str:
    width, legend_top = _LEFT + 2 * _WIDTH + _GAP + 32, _TOP + _HEIGHT + 72
    height = legend_top + _LINE * len(curves) + 16
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="12" fill="#222">',
        f'<title>Latency against throughput</title><rect width="{width}" height="{height}" fill="#fff"/>',
    ]
    for place, (field, title) in enumerate(_PANELS.items()):
        parts += [f'<g transform="translate({_LEFT + place * (_WIDTH + _GAP)} {_TOP})">', *_panel(curves, field, title)]
        parts.append("</g>")
    for place, (curve, colour) in enumerate(zip(curves, COLOURS, strict=False)):
        y, label = legend_top + place * _LINE, f"{curve.server}: {curve.model}, {curve.workload}"
        parts.append(f'<path d="M{_LEFT} {y - 4}h24" stroke="{colour}" stroke-width="3"/>')
        parts.append(_text(_LEFT + 32, y, label[:_LABEL_CHARS], "start"))
    key = "Solid: median. Dashed: 99th percentile. Labels: requests a second. Hollow: some requests failed."
    parts.append(_text(_LEFT, legend_top + len(curves) * _LINE, key, "start", 'fill="#666"'))
    return "\n".join([*parts, "</svg>\n"])


def _text(x: float, y: float, words: str, anchor: str = "middle", style: str = "") -> str:
    shown = html.escape("".join(one if one.isprintable() else "?" for one in words))
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {style}>{shown}</text>'


def _round_numbers(low: float, high: float) -> list[float]:
    """Of the form 1, 2 or 5 times a power of ten, from one that is at most `low` to one that is more than `high`."""
    powers = range(math.floor(math.log10(low)) - 1, math.floor(math.log10(high)) + 2)
    numbers = [digit * 10.0**power for power in powers for digit in (1, 2, 5)]
    return numbers[sum(one <= low for one in numbers) - 1 : sum(one <= high for one in numbers) + 1]


def _panel(curves: list[Curve], field: str, title: str) -> Iterator[str]:
    yield _text(0, -18, title, "start", 'font-size="14" font-weight="bold"')
    series: list[list[tuple[Point, Percentiles]]] = [
        [(one, times) for one in sorted(curve.points, key=_offered) if (times := getattr(one, field))]
        for curve in curves
    ]
    if not (found := [pair for own in series for pair in own]):
        yield _text(0, 12, "No request gave one.", "start")
        return
    times_ms = [max(time_ms, 0.01) for _, times in found for time_ms in (times.p50, times.p99)]
    levels, most = _round_numbers(min(times_ms), max(times_ms)), max(1.0, *(one.tokens_per_s for one, _ in found))
    step = _round_numbers(most / 6, most / 6)[-1]
    steps = math.ceil(most * 1.03 / step)

    def at(tokens_per_s: float, time_ms: float) -> tuple[float, float]:
        share = math.log(max(time_ms, levels[0]) / levels[0]) / math.log(levels[-1] / levels[0])
        return round(_WIDTH * tokens_per_s / (steps * step), 1), round(_HEIGHT * (1 - share), 1)

    for level in levels[:: 1 if len(levels) < 16 else 3]:
        yield f'<path d="M0 {(y := at(0, level)[1])}h{_WIDTH}" stroke="#e4e4e4"/>'
        yield _text(-8, y + 4, f"{level:,.10g}", "end")
    for mark in range(steps + 1):
        yield f'<path d="M{(x := at(mark * step, 0)[0])} 0v{_HEIGHT}" stroke="#e4e4e4"/>'
        yield _text(x, _HEIGHT + 18, f"{mark * step:,.10g}")
    yield _text(_WIDTH / 2, _HEIGHT + 40, "Throughput, tokens/s")
    for own, colour in zip(series, COLOURS, strict=False):
        medians, tails = ([at(one.tokens_per_s, getattr(times, rank)) for one, times in own] for rank in ("p50", "p99"))
        for places, style in ((tails, 'stroke-dasharray="4 4"'), (medians, 'stroke-width="2"')):
            line = " ".join(f"{x},{y}" for x, y in places)
            yield f'<polyline points="{line}" fill="none" stroke="{colour}" {style}/>'
        for (one, _), (x, y), (_, tail_y) in zip(own, medians, tails, strict=True):
            yield f'<circle cx="{x}" cy="{tail_y}" r="2" fill="{colour}"/>'
            yield f'<circle cx="{x}" cy="{y}" r="4" stroke="{colour}" fill="{"#fff" if one.failed else colour}"/>'
            yield _text(x + 7, y + 12, f"{one.rate:g}" if one.rate else "at once", "start", f'fill="{colour}"')


def _offered(point: Point) -> float:
    return point.rate or math.inf
