"""Formats the experiments' scores as the report's tables."""

import json
from typing import NamedTuple

from benchmarks.quality.charts import draw_charts
from benchmarks.quality.scores import find_matching_entry, summarize_difference, summarize_metric


class Section(NamedTuple):
    """A table of the report. It has a column for the difference in distance from each of `baselines`."""

    title: str
    baselines: tuple[str, ...] = ()


SECTIONS = {
    "fashion": Section("S² and CFG over λ", ("CFG",)),
    "few-steps": Section("Few steps", ("CFG",)),
    "mask-order": Section("One mask order for all images, or one for each batch of 50", ("CFG",)),
    "calibration-choice": Section("ω at each λ, on the seeds on which calibrate's rule was chosen", ("CFG",)),
    "calibration": Section("calibrate's suggestion, on fresh seeds", ("CFG", "S², ω = 0.25")),
    "rivals": Section("Other guidance methods"),
    "compute": Section("More steps, at λ = 1.2"),
    "cheaper": Section("Cheaper corrections, at λ = 1 and ω = 1"),
    "confirmation": Section("The fast preset on fresh seeds, at λ = 1 and ω = 1"),
    "budget": Section("Forecast steps on fresh seeds, at λ = 1.2 and ω = 1"),
    "ablations": Section("Masks and intervals, at λ = 1 and ω = 1"),
    "toy-1d": Section("Toy with modes at ±4: methods"),
    "toy-1d-sweep": Section("Toy with modes at ±4: ω and the drop ratio", ("CFG",)),
    "toy-2d": Section("Toy with modes at (±4, ±4): methods"),
    "toy-2d-sweep": Section("Toy with modes at (±4, ±4): ω and the drop ratio", ("CFG",)),
}
INTRODUCTION = """\
Each figure is a mean over seeds, with the standard deviation. A *minus* column is the difference in distance from \
another method on the same noise: below zero is better. *Passes* are block evaluations over the model's depth. All \
tables but the toys' are for the bundled Fashion-MNIST model. [The quality page](../../../docs/quality.md) has the \
method, the charts and the other terms.

The classifier behind the distance is trained where the benchmark runs, so compare distances only between tables that \
were measured with the same setup."""


def format_table(rows, baselines=()):
    metrics = [name for name in next(iter(rows.values()))[0]["seeds"][0] if name not in ("passes", "distance")]
    header = ["Method", "λ", "Steps", "Passes", "Distance", *(f"Minus {x}" for x in baselines)]
    header += map(str.capitalize, metrics)
    lines = [header, ["---", *["--:"] * (len(header) - 1)]]
    for name, entries in rows.items():
        for entry in entries:
            cost = [f"{entry['scale']:g}", str(entry["steps"]), f"{summarize_metric(entry, 'passes')[0]:.1f}"]
            distance, *scores = ("{:.3f} ± {:.3f}".format(*summarize_metric(entry, x)) for x in ("distance", *metrics))
            differences = [_format_difference(entry, rows[x]) for x in baselines]
            lines.append([_format_label(name, entry), *cost, distance, *differences, *scores])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def write_report(results, output_directory):
    """Write quality.json, the charts and quality-report.md."""
    (output_directory / "quality.json").write_text(json.dumps(results, ensure_ascii=False) + "\n", encoding="utf-8")
    draw_charts(results["sections"], output_directory)
    paragraphs = ["# s2fast quality report", INTRODUCTION]
    for name, (title, baselines) in SECTIONS.items():
        paragraphs += [
            f"## {title}",
            format_table(results["sections"][name], baselines),
            f"Setup: {results['setups'][name]}.",
        ]
    (output_directory / "quality-report.md").write_text("\n\n".join(paragraphs) + "\n", encoding="utf-8")


def _format_label(name, entry):
    suggested_scale = entry["seeds"][0].get("s2_scale")
    return name.replace("*", "\\*") + (f", ω = {suggested_scale:g}" if suggested_scale else "")


def _format_difference(entry, row):
    baseline = find_matching_entry(entry, row)
    return (
        ""
        if baseline is None or baseline is entry
        else "{:+.3f} ± {:.3f}".format(*summarize_difference(entry, baseline))
    )
