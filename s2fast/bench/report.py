"""Formats the stored results of `s2fast bench` as a Markdown report and a chart."""

import re
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

type Result = dict[str, Any]  # the contents of one bench-*.json

FP8, FP8_CACHE = FP8_BASELINES = "compiled-fp8", "compiled-fp8-cache"
METHOD_LABELS = {
    "stock-cfg": "stock CFG",
    "stock-s2": "stock S²",
    "compiled-cfg": "compiled CFG",
    "compiled-s2": "compiled S²",
    "openvino-s2": "OpenVINO S²",
    "s2fast-cfg": "s2fast, ω = 0",
    "s2fast": "s2fast",
    "s2fast-fast": "s2fast, fast preset",
    "s2fast-turbo": "s2fast, turbo preset",
    FP8: "compiled S², torchao FP8",
    FP8_CACHE: "compiled S², torchao FP8, cache-dit",
    "s2fast-onnx": "s2fast, onnxruntime",
    "s2fast-tensorrt": "s2fast, TensorRT",
}
DEFAULT_METHODS = tuple(METHOD_LABELS)[:7]
PRESET_BASELINES = {"s2fast-fast": (FP8,), "s2fast-turbo": FP8_BASELINES}
COLUMNS = (
    "Method",
    "Median s",
    "Range s (calls)",
    "Speedup",
    "Over stock CFG",
    "GEMM bound ÷ time",
    "Peak MiB",
    "First call s",
    "Error",
)
LEGEND = (
    "*Speedup* is the time of the fastest exact S² baseline, divided by the method's. The *GEMM bound* is the time of "
    "s2fast's matmul FLOPs at the measured GEMM rate. *Peak* is tensor memory beyond the weights; for onnxruntime and "
    "OpenVINO, it is the growth of the process's or the GPU's memory in the first call. *Error* is the relative L2 "
    "distance from the same call in fp32. On a CPU that has no instructions for the case's dtype, the compiled "
    "baselines and OpenVINO run in fp32, which is faster there. A stock baseline that takes over a minute is timed "
    "once, outside the interleaved rounds and while its memory is traced. *First call* benefits from the warm-up of "
    "earlier methods and from the compilers' disk caches."
)


def compute_median_seconds(result: Result) -> dict[str, float]:
    return {
        name: median(result["contenders"][name]["seconds"]) for name in METHOD_LABELS if name in result["contenders"]
    }


def compute_fastest_baseline_seconds(result: Result) -> float | None:
    """Return the median time of the fastest exact S² baseline, or None if none was measured."""
    return min(
        (seconds for name, seconds in compute_median_seconds(result).items() if name.endswith("-s2")), default=None
    )


def _format_label(result: Result, name: str) -> str:
    """Return the method's label, with its precision and use of graphs. Results of 0.2.0 lack "peer_graphs"."""
    if name in FP8_BASELINES:
        return METHOD_LABELS[name] + ", CUDA graphs" * result["fp8_baselines"][name]["cuda_graphs"]
    if name.startswith("compiled"):
        return (
            METHOD_LABELS[name] + ", fp32" * result["peer_in_fp32"] + ", CUDA graphs" * result.get("peer_graphs", False)
        )
    if name.startswith("openvino"):
        return METHOD_LABELS[name] + ", {version}, {precision}".format(**result["openvino"])
    return METHOD_LABELS[name]


def format_table(result: Result) -> str:
    times, baseline_seconds, gemm_bound = (
        compute_median_seconds(result),
        compute_fastest_baseline_seconds(result),
        (result["flops"] or 0) / result["gemm_rate"],
    )
    rows: list[Sequence[str]] = []
    for name, seconds in times.items():
        measurement, has_s2 = result["contenders"][name], not name.endswith("cfg")
        rows.append(
            (
                _format_label(result, name),
                f"{seconds:.3g}",
                f"{min(measurement['seconds']):.3g}–{max(measurement['seconds']):.3g} ({len(measurement['seconds'])})",
                f"{baseline_seconds / seconds:.2f}" if baseline_seconds and has_s2 else "",
                f"{seconds / times['stock-cfg'] - 1:+.0%}" if "stock-cfg" in times else "",
                f"{gemm_bound / seconds:.0%}"
                if gemm_bound and has_s2 and name not in (*PRESET_BASELINES, *FP8_BASELINES)
                else "",
                f"{measurement['peak_bytes'] / 2**20:.1f}",
                f"{measurement['first_call']:.3g}" if measurement["first_call"] else "",
                "" if measurement["error"] is None else f"{measurement['error']:.2e}",
            )
        )
    return format_markdown_table(COLUMNS, rows)


def list_fp8_comparisons(result: Result) -> list[str]:
    """Return a sentence for each pair of a preset and an FP8 baseline in `result`, and one on the cache's setting."""
    times = compute_median_seconds(result)
    lines = [
        f"Speedup of {METHOD_LABELS[preset]} over {METHOD_LABELS[baseline]}: {times[baseline] / times[preset]:.2f}×."
        for preset, baselines in PRESET_BASELINES.items()
        for baseline in baselines
        if preset in times and baseline in times
    ]
    if FP8_CACHE in times:
        lines.append(
            f"cache-dit ran {result['fp8_baselines'][FP8_CACHE]['block_fraction']:.0%} of the block evaluations, on a "
            "fixed list of steps. The list is chosen to match the turbo preset's PSNR on the bundled model."
        )
    return lines


def format_markdown_table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (columns, ["---", *["--:"] * (len(columns) - 1)], *rows))


def format_markdown(results: Sequence[Result], chart_name: str) -> str:
    paragraphs = ["# s2fast benchmark report", f"![Each method's median time]({chart_name})", LEGEND]
    for result in results:
        run, machine = result["run"], result["machine"]
        block_overhead = run["block_evaluations"] / run["cfg_block_evaluations"] - 1
        paragraphs += [
            f"## {escape_markdown(result['title'])}",
            format_table(result),
            *list_fp8_comparisons(result),
            f"{escape_markdown(result['weights'])}, {result['weight_bytes'] / 2**20:,.0f} MiB. "
            f"s2fast ran the {run['backend']} "
            f"backend with {escape_markdown(run['attention'])} attention, "
            f"{'with' if run['cuda_graphs'] else 'without'} CUDA "
            f"graphs, and {block_overhead:+.0%} block evaluations. "
            f"GEMM rate: {result['gemm_rate'] / 1e9:,.0f} GFLOP/s. "
            f"{escape_markdown('; '.join(f'{name} {value}' for name, value in machine.items()))}.",
            *map(escape_markdown, result.get("notes", ())),
            f"    {' '.join(result['command'].splitlines())}",
        ]
    return "\n\n".join(paragraphs) + "\n"


def draw_chart(results: Sequence[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.7 * len(results)), layout="constrained")
    for axes, result in zip(figure.subplots(len(results), squeeze=False)[:, 0], results, strict=True):
        times = compute_median_seconds(result)
        colors = ["#1f6fb2" if name.startswith("s2fast") else "#a8a8a8" for name in times]
        bars = axes.barh([_format_label(result, name) for name in times], list(times.values()), color=colors)
        axes.bar_label(bars, [f"{seconds:.3g} s" for seconds in times.values()], padding=3, fontsize=8)
        axes.set_title(result["title"], loc="left", fontsize=9, fontweight="bold", parse_math=False)
        axes.set(xticks=[], xlim=(0, 1.1 * max(times.values())), frame_on=False)
        axes.tick_params(length=0, labelsize=8)
        axes.invert_yaxis()
    figure.savefig(path, dpi=100)


def escape_markdown(text: str) -> str:
    """Return `text` on one line, with the characters that Markdown would interpret escaped."""
    return re.sub(r"([\\`*_\[\]<>|&#~$!])", r"\\\1", " ".join(text.split()))
