"""Formats the speed stage's results as a Markdown report and as a console summary."""

from collections.abc import Iterator, Sequence
from typing import Any

from benchmarks.gpu.cases import CALLBACK, COMPILED_S2, FAST, FP8, FP8_CACHE, IDEAL_CACHE, STOCK_CFG, TURBO, Case
from benchmarks.gpu.targets import Result, check_targets, compute_speedup, find_misses, get_median_seconds
from s2fast.bench.report import escape_markdown, format_markdown_table
from tests.gpu.summary import get_last_error_line

LEGEND = (
    "Whole calls in bf16 at batch 1, with seeded random weights and without a text encoder or VAE. `compiled-s2` is S² "
    "under `torch.compile`, with CUDA graphs and the fastest library attention. A ratio above 1 means that s2fast is "
    "faster. *Sub-network* is the block evaluations of the sub-networks, and *prefix* those that they reuse from the "
    "full pass, as fractions of steps × blocks; the figures in parentheses are those of the default call at full "
    "depth. *Distance* is the relative L2 distance from the output of `compiled-s2`."
)
PRESET_LEGEND = (
    "All methods run at full depth. *Steps* is the length of the timed call. *Median s* is scaled from it to "
    "{step_count} steps, and *Range s* is as timed. In a shorter call a baseline guides no larger a fraction of the "
    "steps than in the default call, and the fast preset's sub-networks run no smaller a fraction of the blocks. "
    f"{FP8} has torchao's per-row FP8 and fused QKV projections, without Inductor's coordinate descent tuning. "
    f"{FP8_CACHE} is timed with cache-dit and a fixed list of computed steps. *Blocks* is the fraction of its block "
    f"evaluations that remains. {IDEAL_CACHE} is derived, not timed: the time of {FP8}, multiplied by the fraction "
    "at which cache-dit reaches the turbo preset's PSNR on the bundled model."
)
OVERVIEW_COLUMNS = (
    "Case", "Size", "Blocks", "Steps", "Sub-network", "Prefix", "s2fast s", "× compiled S²", "With a callback",
    "× stock CFG", "Targets",
)  # fmt: skip
METHOD_COLUMNS = (
    "Method", "Steps", "Median s", "Range s", "× compiled S²", "Distance", "Backend", "Attention", "Graphs", "Captures",
    "Blocks over CFG", "Blocks",
)  # fmt: skip


def format_number(value: float | None, specifier: str = ".2f") -> str:
    return "" if value is None else format(value, specifier)


def format_markdown(cases: Sequence[Case], report: dict[str, Any]) -> str:
    results = [(case, report["cases"][case.name]) for case in cases]
    machine = "; ".join(f"{name} {value}" for name, value in report["machine"].items())
    parts = ["# Speed on a GPU", f"{escape_markdown(machine)}. From `make gpu-check STAGES=speed`.", LEGEND]
    if report["rehearsal"]:
        parts.insert(1, "**This is a dry run on a CPU with small models. Its times are not meaningful.**")
    rows = [_format_overview_row(case, result) for case, result in results if get_median_seconds(result, "s2fast")]
    parts += [format_markdown_table(OVERVIEW_COLUMNS, rows)] if rows else []
    for case, result in results:
        parts += [f"## {case.name}", *_format_case(case, result)]
    return "\n\n".join(parts) + "\n"


def _format_overview_row(case: Case, result: Result) -> list[str]:
    workload, default = result["workload"], result["default_workload"]
    pairs = (("s2fast", COMPILED_S2), (CALLBACK, COMPILED_S2), ("s2fast", STOCK_CFG))
    return [
        case.name,
        result["size"],
        f"{result['depth']} of {result['full_depth']}",
        f"{result['step_count']} of {result['default_step_count']}",
        *(f"{workload[key]:.2f} ({default[key]:.2f})" for key in ("subnetwork_fraction", "prefix_fraction")),
        format_number(get_median_seconds(result, "s2fast"), ".3f"),
        *(format_number(compute_speedup(result, *pair)) for pair in pairs),
        "**missed**" if find_misses(case, result) else "met" if check_targets(case, result) else "",
    ]


def _format_case(case: Case, result: Result) -> Iterator[str]:
    if measurements := result.get("contenders"):
        if FAST in case.methods:
            yield PRESET_LEGEND.format(step_count=result["step_count"])
        rows = [_format_method_row(result, name) for name in measurements]
        yield format_markdown_table(METHOD_COLUMNS, rows)
    if "bandwidth" in result:
        rows = [(name, f"{x['gb_per_s']:.0f}", f"{x['copy_fraction']:.0%}") for name, x in result["bandwidth"].items()]
        yield format_markdown_table(("Op", "GB/s", "Of a copy's bandwidth"), rows)
    if "attention" in result:
        yield "Attention in dense TFLOP/s. The shape is batch × queries × keys × heads × head size."
        yield _format_kernel_table(result["attention"])
    if "gemms" in result:
        yield "Linear layers in TFLOP/s. An up projection includes its GELU and, in 8 bits, the next layer's rounding."
        yield _format_kernel_table(result["gemms"])
        rows = [(name, f"{x['gb_per_s']:.0f}") for name, x in result["quantizers"].items()]
        yield format_markdown_table(("Op and width", "GB/s"), rows)
    lines = [f"{'Met' if x.is_met else '**Missed**'}: {escape_markdown(str(x))}" for x in check_targets(case, result)]
    lines += [escape_markdown(line) for line in (*_list_problems(result), *_list_notes(result))]
    if lines:
        yield "\n".join(f"- {line}" for line in lines)
    if profiles := result.get("profiles"):
        yield from _format_profiles(profiles, includes_kernels=FAST in case.methods or bool(find_misses(case, result)))


def _format_method_row(result: Result, name: str) -> list[str]:
    measurement = result["contenders"][name]
    return [
        name + " (derived)" * measurement.get("is_derived", False),
        str(measurement.get("step_count", result["step_count"])),
        format_number(get_median_seconds(result, name), ".3f"),
        f"{min(measurement['seconds']):.3f}–{max(measurement['seconds']):.3f}",
        format_number(compute_speedup(result, name, COMPILED_S2)),
        format_number(measurement.get("distance_from_peer"), ".1e"),
        measurement.get("backend", ""),
        escape_markdown(measurement.get("attention", "")),
        {True: "yes", False: "no", None: ""}[measurement.get("cuda_graphs")],
        ", ".join(map(str, measurement.get("captures", ()))),
        format_number(measurement.get("overhead"), "+.1%"),
        format_number(measurement.get("block_fraction"), ".3f"),
    ]


def _format_kernel_table(shapes: dict[str, Any]) -> str:
    names = list(dict.fromkeys(name for row in shapes.values() for name in row["kernels"]))
    rows = [
        [
            label,
            "×".join(map(str, row["shape"].values())),
            *(format_number(row["kernels"].get(name, {}).get("tflop_per_s"), ".0f") for name in names),
            format_number(max((kernel.get("error", 0) for kernel in row["kernels"].values()), default=None), ".1e"),
        ]
        for label, row in shapes.items()
    ]
    return format_markdown_table(("Model", "Shape", *map(escape_markdown, names), "Largest error"), rows)


def _format_profiles(profiles: dict[str, Any], includes_kernels: bool) -> Iterator[str]:
    categories = list(dict.fromkeys(name for profile in profiles.values() for name in profile["category_ms"]))
    rows = [
        [
            name,
            str(profile["step_count"]),
            f"{1000 * profile['seconds']:.1f}",
            f"{profile['kernel_ms']:.1f}",
            *(format_number(profile["category_ms"].get(category), ".1f") for category in categories),
        ]
        for name, profile in profiles.items()
    ]
    yield format_markdown_table(("Profile, ms", "Steps", "Call", "All kernels", *categories), rows)
    for name, profile in profiles.items() if includes_kernels else ():
        rows = [(escape_markdown(x["name"][:100]), f"{x['ms']:.1f}", str(x["count"])) for x in profile["top_kernels"]]
        yield format_markdown_table((f"Top kernels of {name}", "ms", "Launches"), rows)


def _list_problems(result: Result) -> list[str]:
    lines = [f"Error in {key}: {get_last_error_line(error)}" for key, error in result["errors"].items()]
    return lines + ([f"Skipped: {result['skipped']}"] if "skipped" in result else [])


def _list_notes(result: Result) -> list[str]:
    measurements = result.get("contenders", {})
    notes = dict.fromkeys(note for measurement in measurements.values() for note in measurement.get("notes", ()))
    approximations = {name: measurement.get("approximations") for name, measurement in measurements.items()}
    return [*(f"{name}: {' '.join(lines)}" for name, lines in approximations.items() if lines), *notes]


def format_summary(cases: Sequence[Case], report: dict[str, Any]) -> list[str]:
    """Return a few lines for each case. A ratio is a method's median time divided by that of s2fast."""
    lines = []
    for case in cases:
        result = report["cases"][case.name]
        figures = []
        if seconds := get_median_seconds(result, "s2fast"):
            measurement = result["contenders"]["s2fast"]
            graph_suffix = "/graphs" if measurement["cuda_graphs"] else ""
            figures.append(f"{seconds:.3f} s {measurement['backend']}/{measurement['attention']}{graph_suffix}")
            if distance := measurement.get("distance_from_peer"):
                figures.append(f"distance {distance:.0e}")
            others = [name for name in result["contenders"] if name != "s2fast"]
            figures += [f"{name} {compute_speedup(result, 's2fast', name):.3f}" for name in others]
        for name in (FAST, TURBO):
            if seconds := get_median_seconds(result, name):
                baselines = [x for x in result["contenders"] if x not in (FAST, TURBO)]
                ratios = " ".join(f"{x} {compute_speedup(result, name, x):.2f}" for x in baselines)
                figures.append(f"{name} {seconds:.3f} s ({ratios})")
        figures += [f"{name} {row['copy_fraction']:.0%}" for name, row in result.get("bandwidth", {}).items()]
        figures += [f"{result['first_call_seconds']:.1f} s"] if "first_call_seconds" in result else []
        lines.append(f"{case.name}: {', '.join(figures)}")
        lines += [f"  {reason[:200]}" for reason in dict.fromkeys(result.get("rejected_attention", {}).values())]
        for label, row in result.get("attention", {}).items():
            rates = " ".join(f"{name} {kernel['tflop_per_s']:.0f}" for name, kernel in row["kernels"].items())
            lines.append(f"  TFLOP/s {label}: {rates}")
        lines += [f"  MISS {check}" for check in find_misses(case, result) if check.value is not None]
        lines += [f"  {line}" for line in _list_problems(result)[:3]]
    return lines
