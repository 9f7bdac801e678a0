"""Formats a result of `s2fast bench --fidelity` as a Markdown report and a chart."""

from pathlib import Path
from typing import Any

from s2fast.bench.approximations import ApproximationMeasurement
from s2fast.bench.fidelity import FidelityPoint, compute_pareto_frontier, interpolate_psnr
from s2fast.bench.report import escape_markdown, format_markdown_table

REPORTED_WORK_VALUES = 0.3, 0.4, 0.5, 0.6
LEGEND = (
    "PSNR in dB of the latents against the same method with all steps computed. Work is block evaluations divided by "
    "stock CFG's. Values between measured settings are interpolated. Each step cache gets its best setting for each "
    "work value, selected on the measured samples; the calibrated steps were selected on other noise. The caches run "
    "on the stock pipeline and all other methods in s2fast. Times are of single warm calls."
)
APPROXIMATIONS_LEGEND = (
    "Each row is one warm call of `s2fast.compile(pipe, <options>)`, on the same noise. PSNR is of the latents to "
    "those of exact S². Other masks give an equally valid result, so the second row shows how much PSNR they alone "
    "cost; the cheaper correction and the presets use other masks too. Without `attention_density`, a preset has "
    "sparse attention only on a GPU and from 12,000 tokens."
)


def format_approximations(measurements: list[ApproximationMeasurement]) -> str:
    """Return the table of `measurements`, whose first item is the reference."""
    rows, exact_seconds = [], measurements[0].seconds or 0
    for measurement in measurements:
        options = ", ".join(f"{name}={value!r}" for name, value in measurement.options.items())
        cells = ["", "", ""]
        if measurement.seconds and (measurement.psnr is not None or not measurement.inactive):
            psnr = "" if measurement.psnr is None else f"{measurement.psnr:.1f}"
            cells = [psnr, f"{measurement.seconds:.3g}", f"{exact_seconds / measurement.seconds:.2f}"]
        remark = f"No effect here: {', '.join(measurement.inactive)}" if measurement.inactive else ""
        remark = remark if measurement.seconds else f"Cannot run: {escape_markdown(measurement.notes[0])}"
        rows.append([measurement.name, f"`{options}`" if options else "", *cells, remark])
    return format_markdown_table(["Approximation", "Options", "PSNR dB", "Seconds", "× exact", "Remark"], rows)


def list_approximation_notes(measurements: list[ApproximationMeasurement]) -> list[str]:
    """Return the notes that exact S² does not have. They say why an approximation had no effect."""
    notes = dict.fromkeys(note for measurement in measurements if measurement.inactive for note in measurement.notes)
    return [note for note in notes if note not in measurements[0].notes]


def format_table(result: dict[str, Any]) -> str:
    """Return the table of each method's PSNR at `REPORTED_WORK_VALUES`."""
    rows = []
    for name, points in result["methods"].items():
        values = [interpolate_psnr(points, work) if len(points) > 1 else None for work in REPORTED_WORK_VALUES]
        name += f": {points[0].psnr:.1f} dB at work {points[0].work:.2f}" * (len(points) == 1)
        rows.append([name, *("" if value is None else f"{value:.1f}" for value in values)])
    return format_markdown_table(["Method", *(f"Work {work}" for work in REPORTED_WORK_VALUES)], rows)


def format_markdown(result: dict[str, Any], chart_name: str) -> str:
    machine = "; ".join(f"{name} {value}" for name, value in result["machine"].items())
    measurements = result["approximations"]
    paragraphs = [f"# {escape_markdown(result['title'])}", "## Approximations", APPROXIMATIONS_LEGEND]
    paragraphs += [format_approximations(measurements), *map(escape_markdown, list_approximation_notes(measurements))]
    paragraphs += [
        "## Forecasts, caches and fewer steps",
        f"![PSNR against work and time]({chart_name})",
        LEGEND,
        format_table(result),
    ]
    paragraphs += [escape_markdown(f"{result['weights']}. Stock CFG takes {result['cfg_seconds']:.3g} s. {machine}.")]
    return (
        "\n\n".join(
            [*paragraphs, *map(escape_markdown, result["notes"]), f"    {' '.join(result['command'].splitlines())}"]
        )
        + "\n"
    )


def draw_chart(result: dict[str, Any], path: Path) -> None:
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 5), layout="constrained")
    work_axes, time_axes = figure.subplots(1, 2, sharey=True)
    for index, (name, points) in enumerate(result["methods"].items()):
        frontier: list[FidelityPoint] = [
            x for x in compute_pareto_frontier(points) if x.psnr < 100
        ]  # a cache that never hits has no error
        is_s2fast = "step_budget" in name or "preset" in name
        style = {"color": colormaps["tab20"](2 * index % 20 + index // 10), "linewidth": 2.5 if is_s2fast else 1}
        line_format = ("o" if is_s2fast else ".") + ("-" if name.startswith("S²") else "--")
        work_axes.plot([x.work for x in frontier], [x.psnr for x in frontier], line_format, label=name, **style)
        time_axes.plot(
            [x.seconds / result["cfg_seconds"] for x in frontier], [x.psnr for x in frontier], line_format, **style
        )
    work_axes.set(xlabel="Block evaluations over stock CFG's", ylabel="PSNR to the method's own full run, dB")
    time_axes.set(xlabel="Time over stock CFG's")
    figure.suptitle(result["title"], fontsize=10, parse_math=False)
    figure.legend(loc="outside right center", fontsize=8)
    figure.savefig(path, dpi=90)
