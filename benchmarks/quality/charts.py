"""The report's charts. No panel has more than five lines, and CFG is always the black line."""

from matplotlib.figure import Figure

from benchmarks.quality.scores import summarize_metric

LABELS = {"scale": "CFG scale λ", "steps": "Steps", "distance": "Distance (lower is better)"}
COLORS = "#56b4e9", "#0072b2", "#e69f00", "#d55e00"


def draw_charts(sections, output_directory):
    for name, draw_chart in {"quality": draw_overview, "baselines": draw_baselines, "toys": draw_toys}.items():
        draw_chart(sections).savefig(output_directory / f"{name}.png", dpi=80)


def draw_overview(sections):
    """Return a figure of the exact preset's distance over λ, and over the step count."""
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    scale_axes, *step_axes = figure.subplots(1, 3)
    exact = {name: row for name, row in sections["fashion"].items() if not name.startswith("Fast")}
    _plot_rows(scale_axes, exact, "scale", "16 steps")
    for axes, scale in zip(step_axes, sorted({x["scale"] for x in sections["few-steps"]["CFG"]}), strict=True):
        rows = {name: [x for x in row if x["scale"] == scale] for name, row in sections["few-steps"].items()}
        _plot_rows(axes, rows, "steps", f"Few steps, λ = {scale:g}" + " (CFG off)" * (scale == 1))
        axes.set_xticks([x["steps"] for x in rows["CFG"]])
    return figure


def draw_baselines(sections):
    """Return a figure with one panel per method. The x axis is accuracy, because their scales are not comparable."""
    rows = dict(sections["rivals"])
    cfg, figure = rows.pop("CFG"), Figure(figsize=(12, 5.6), layout="constrained")
    for axes, (name, row) in zip(figure.subplots(2, 4, sharex=True, sharey=True).flat, rows.items(), strict=True):
        _plot_row(axes, cfg, "accuracy", color="black", label="CFG")
        _plot_row(axes, row, "accuracy", color=COLORS[-1])
        for entry in row:
            point = summarize_metric(entry, "accuracy")[0], summarize_metric(entry, "distance")[0]
            style = {"textcoords": "offset points", "ha": "right", "color": COLORS[-1]}
            axes.annotate(f"{entry['scale']:g}", point, (-2, -14), **style)
        axes.margins(x=0.13)
        axes.set(title=name, ylim=(0, 1.15 * max(summarize_metric(x, "distance")[0] for x in cfg)))
    figure.axes[0].legend()
    figure.supxlabel("Accuracy (higher is better). The numbers are λ.", fontsize="medium")
    figure.supylabel(LABELS["distance"], fontsize="medium")
    return figure


def draw_toys(sections):
    """Return a figure of the modes' shift over ω, with one line for each drop ratio."""
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    cases = [(task, x) for task in ("toy-1d", "toy-2d") for x in sections[f"{task}-sweep"]["CFG"]]
    for axes, (task, cfg) in zip(figure.subplots(1, len(cases), sharey=True), cases, strict=True):
        by_ratio = {}
        for entry in (x for name, row in sections[f"{task}-sweep"].items() if name != "CFG" for x in row):
            if entry["scale"] == cfg["scale"]:
                by_ratio.setdefault(entry["options"]["drop_ratio"], []).append(entry | entry["options"])
        axes.axhline(summarize_metric(cfg, "shift")[0], color="black", label="CFG")
        for (ratio, row), color in zip(by_ratio.items(), COLORS, strict=True):
            _plot_row(axes, row, "s2_scale", "shift", color=color, label=f"S², drop ratio {ratio:g}")
        axes.set(title=f"{task.removeprefix('toy-').upper()} toy, λ = {cfg['scale']:g}", xlabel="ω")
    figure.axes[0].set(ylabel="Outward shift of the modes (0 is right)", ylim=(0, None))
    figure.axes[0].legend()
    return figure


def _plot_rows(axes, rows, x, title):
    for (name, row), color in zip(rows.items(), ("black", *COLORS), strict=False):
        _plot_row(axes, row, x, color=color, label=name)
    axes.set(title=title, xlabel=LABELS[x], ylabel=LABELS["distance"], ylim=(0, None))
    axes.legend()


def _plot_row(axes, row, x, y="distance", **style):
    means, deviations = zip(*(summarize_metric(entry, y) for entry in row), strict=True)
    axes.errorbar([summarize_metric(entry, x)[0] for entry in row], means, deviations, fmt="o-", ms=4, **style)
    axes.grid(alpha=0.25)
