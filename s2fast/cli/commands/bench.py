"""Benchmark s2fast against stock and compiled diffusers, and write JSON, a report and a chart."""

import argparse
import json
import shlex
from dataclasses import asdict
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch

from s2fast.bench import report
from s2fast.bench.discovery import resolve_transformers
from s2fast.bench.machine import describe_machine
from s2fast.bench.report import DEFAULT_METHODS, METHOD_LABELS
from s2fast.cli.flags import (
    DTYPES,
    OPTION_FLAGS,
    PIPELINE_FLAGS,
    add_device_flags,
    add_model_flags,
    add_output_flags,
    get_flag_name,
    select_device,
    validate_pixel_count,
)
from s2fast.cli.loading.model import resolve_model, translate_value_errors
from s2fast.cli.parsing import ExtendUniqueAction, make_int_parser, make_value_parser
from s2fast.cli.prompts import make_slug
from s2fast.errors import OptionError
from s2fast.pipelines.components import Pipeline
from s2fast.utils.atomic_io import prepare_directory, read_json, replace_files_atomically, write_json

FORMAT_VERSION = 1
MAX_COUNT = 1000  # the limit of --depth, --batch, --rounds and --drop
SIZE_PARAMETERS = {"height": "height", "width": "width", "frames": "num_frames"}  # flag -> pipeline parameter
# The flags that identify a case. Their values are part of its file name.
CASE_FLAGS = ("dtype", "depth", "steps", *SIZE_PARAMETERS, "batch", "drop", "backend", "attention", "guidance_scale")


class Workload(NamedTuple):
    pipe: Pipeline
    call_arguments: dict[str, Any]
    weights_description: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(
        parser,
        "; or a real model's architecture with random weights: sd3-medium, sd3.5-medium, sd3.5-large, wan-1.3b, "
        "wan-14b, dit-xl, flux, flux2, flux2-klein-4b, z-image, qwen-image, pixart-sigma, sana, cogvideox-2b, "
        "hunyuan-video, ltx-video, ltx-2",
    )
    add_output_flags(parser, "replace an existing result of the same case")
    add_device_flags(parser, "bf16")
    count_kwargs: dict[str, Any] = {"type": make_int_parser(1, MAX_COUNT), "metavar": "N"}
    parser.add_argument("--depth", **count_kwargs, help="truncate a model with random weights to this many blocks")
    for name in ("num_inference_steps", *SIZE_PARAMETERS.values(), "guidance_scale"):
        flag, parse_value, metavar, help_text = PIPELINE_FLAGS[name]
        parser.add_argument(flag, type=parse_value, metavar=metavar, help=f"{help_text} (default: the model's)")
    parser.add_argument("--batch", **count_kwargs, help="the number of samples in each call (default: 1)")
    parser.add_argument(
        "--drop",
        action=ExtendUniqueAction,
        type=make_int_parser(0, MAX_COUNT),
        metavar="BLOCK",
        help="drop these blocks at every step, instead of drawing masks from a pool",
    )
    for name in ("backend", "attention"):
        parser.add_argument(f"--{name}", **OPTION_FLAGS[name])
    parser.add_argument("--rounds", **count_kwargs, default=3, help="timed calls of each method (default: 3)")
    parser.add_argument(
        "--contenders",
        action=ExtendUniqueAction,
        type=make_value_parser(str, f"one of {', '.join(METHOD_LABELS)}", METHOD_LABELS.__contains__),
        metavar="NAME",
        help=f"the methods to time besides s2fast, from {', '.join(METHOD_LABELS)} (default: all except the "
        "approximate methods and the engines; OpenVINO where it can run). A preset adds its FP8 baselines",
    )
    parser.add_argument(
        "--prompt", action="append", help="the prompt for a model with trained weights; repeat it for a batch"
    )
    parser.add_argument(
        "--fidelity", action="store_true", help="measure the PSNR and time of each approximation, and of step caches"
    )
    parser.add_argument(
        "--no-reference",
        action="store_true",
        help="skip the fp32 reference run, which the error and the GEMM lower bound require",
    )


def run_command(flags: argparse.Namespace) -> None:
    device = select_device(flags.device)
    validate_pixel_count(flags.height, flags.width, flags.frames, flags.batch)
    case_values = {name: value for name in CASE_FLAGS if (value := vars(flags)[name]) is not None}
    result_path = _get_result_path(flags, case_values, device)
    if result_path.exists() and not flags.overwrite:
        raise OptionError(f"{result_path} exists. Pass --overwrite, or another --out.")
    prepare_directory(flags.out)
    # They are read now, so that an invalid file fails before the measurement.
    other_paths = [] if flags.fidelity else [path for path in flags.out.glob("bench-*.json") if path != result_path]
    other_results = {path: _read_result(path) for path in other_paths}

    workload = _load_workload(flags, device)
    if flags.guidance_scale is not None:
        workload.call_arguments["guidance_scale"] = flags.guidance_scale
    options: dict[str, Any] = {name: case_values[name] for name in ("backend", "attention") if name in case_values}
    options |= {"pool": [flags.drop], "protect": ()} if flags.drop else {}
    with translate_value_errors():
        if flags.fidelity:
            measurements = _measure_fidelity(workload, options)
            step_count = measurements["steps"]
        else:
            measurements = _measure_speed(workload, options, flags)
            step_count = len(measurements["run"].masks)

    header = {
        "format": FORMAT_VERSION,
        "title": _format_title(flags, workload, device, step_count),
        "command": _format_command(flags, case_values, device),
        "weights": workload.weights_description,
        "machine": describe_machine(device),
    }
    result = header | json.loads(json.dumps(measurements, default=asdict))
    write_json(result_path, result, flags.overwrite)
    if flags.fidelity:
        from s2fast.bench import fidelity_report

        report_path = result_path.with_suffix(".md")
        _write_report(fidelity_report, header | measurements, report_path, result_path.with_suffix(".png"))
        lines = [fidelity_report.format_approximations(measurements["approximations"])]
        lines += fidelity_report.list_approximation_notes(measurements["approximations"])
        lines += ["", fidelity_report.format_table(measurements), *result["notes"]]
    else:
        report_path, results = flags.out / "bench-report.md", other_results | {result_path: result}
        _write_report(report, [results[path] for path in sorted(results)], report_path, flags.out / "bench-chart.png")
        lines = [report.format_table(result), *report.list_fp8_comparisons(result)]
        lines += [*result["notes"], *result["run"]["notes"]]
    print(*lines, f"Wrote {result_path} and {report_path}", sep="\n")


def _load_workload(flags: argparse.Namespace, device: torch.device) -> Workload:
    """Build MODEL from `MODEL_CONFIGS`, or else load it as the other commands do."""
    from s2fast.bench.model_configs import MODEL_CONFIGS

    size = {name: value for name in SIZE_PARAMETERS if (value := vars(flags)[name])}
    dtype, batch_size = DTYPES[flags.dtype], flags.batch or 1
    if flags.fidelity and (flags.contenders or flags.drop):
        raise OptionError("--fidelity selects its methods and masks itself. Omit --contenders and --drop.")
    if model_config := MODEL_CONFIGS.get(flags.model):
        has_random_weights = bool(model_config.config)
        unsupported_sizes = size.keys() - model_config.size.keys()
        _reject_flags(flags, [*unsupported_sizes, "prompt", "base", "fidelity" if has_random_weights else "depth"])
        pipe = model_config.build_pipeline(dtype, str(device), flags.depth)
        arguments = model_config.make_arguments(pipe, batch_size, **{**model_config.size, **size})
        arguments = arguments | {"num_inference_steps": flags.steps or model_config.step_count}
        return Workload(pipe, arguments, "Seeded random weights" if has_random_weights else "The bundled weights")

    model = resolve_model(flags.model, flags.base)
    _reject_flags(flags, ["depth", *(name for name in size if SIZE_PARAMETERS[name] not in model.spec.parameters)])
    if flags.fidelity and not flags.prompt:
        raise OptionError("--fidelity requires --prompt, because the PSNR depends on the image content.")
    pipe = model.load_pipeline(dtype).to(device)
    arguments = {}
    for prompt in (flags.prompt or ["1"]) * batch_size:  # time does not depend on the text, and "1" is also a class
        for name, value in model.spec.get_prompt_arguments(pipe, prompt).items():
            arguments.setdefault(name, []).extend(value if isinstance(value, list) else [value])
    arguments |= {SIZE_PARAMETERS[name]: value for name, value in size.items()}
    arguments["output_type"] = model.spec.raw_output_type
    if flags.steps:
        arguments["num_inference_steps"] = flags.steps
    return Workload(pipe, arguments, "The model's own weights")


def _reject_flags(flags: argparse.Namespace, names: list[str]) -> None:
    for name in names:
        if vars(flags)[name]:
            raise OptionError(f"{flags.model} does not take --{name}. Omit the flag.")


def _measure_speed(workload: Workload, options: dict[str, Any], flags: argparse.Namespace) -> dict[str, Any]:
    from s2fast.bench.benchmark import SpeedBenchmark

    benchmark = SpeedBenchmark(workload.pipe, workload.call_arguments, **options)
    default_methods = [name for name in DEFAULT_METHODS if name != "openvino-s2" or benchmark.device.type == "cpu"]
    methods = list(flags.contenders or default_methods)
    methods += [baseline for name in methods for baseline in report.PRESET_BASELINES.get(name, ())]
    optional_methods = (*report.FP8_BASELINES, *(() if flags.contenders else ("openvino-s2",)))
    return benchmark.measure_methods(methods, flags.rounds, not flags.no_reference, optional_methods)


def _measure_fidelity(workload: Workload, options: dict[str, Any]) -> dict[str, Any]:
    from s2fast.bench.approximations import measure_approximations
    from s2fast.bench.fidelity import FidelityBenchmark

    measurements = FidelityBenchmark(workload.pipe, workload.call_arguments, **options).measure_methods()
    measurements["approximations"] = measure_approximations(workload.pipe, workload.call_arguments, **options)
    return measurements


def _get_result_path(flags: argparse.Namespace, case_values: dict[str, Any], device: torch.device) -> Path:
    case_name = "-".join(make_slug(f"{name} {value}") for name, value in case_values.items()).removeprefix("dtype-")
    prefix = "fidelity" if flags.fidelity else "bench"
    return flags.out / f"{prefix}-{make_slug(Path(flags.model).name)}-{device.type}-{case_name}.json"


def _format_title(flags: argparse.Namespace, workload: Workload, device: torch.device, step_count: int) -> str:
    arguments = workload.call_arguments
    block_count = len(next(iter(resolve_transformers(workload.pipe, arguments).values())).blocks)
    size = "×".join(str(arguments[name]) for name in SIZE_PARAMETERS.values() if name in arguments)
    batch_size = (flags.batch or 1) * len(flags.prompt or ["1"])
    details = [size, f"batch {batch_size}", f"{block_count} blocks", f"steps: {step_count}"]
    return ", ".join(filter(None, [flags.model, f"{flags.dtype} on {device.type}", *details]))


def _format_command(flags: argparse.Namespace, case_values: dict[str, Any], device: torch.device) -> str:
    """Return the shell command that reproduces this case."""
    tokens = ["s2fast", "bench", flags.model, "--device", str(device)]
    speed_values = {} if flags.fidelity else {"rounds": flags.rounds, "contenders": flags.contenders}
    for name, value in (case_values | speed_values).items():
        if value is not None:
            tokens += [get_flag_name(name), *map(str, value if isinstance(value, list) else [value])]
    tokens += [f"--prompt={prompt}" for prompt in flags.prompt or ()]
    tokens += [f"--base={flags.base}"] if flags.base else []
    tokens += [get_flag_name(name) for name in ("no_reference", "fidelity") if vars(flags)[name]]
    return shlex.join(tokens)


def _read_result(path: Path) -> dict[str, Any]:
    try:
        result = read_json(path)
        if result["format"] == FORMAT_VERSION:
            return dict(result)
    except (ValueError, KeyError, TypeError):
        pass
    raise OptionError(
        f"{path} is not a result of s2fast bench in format {FORMAT_VERSION}. Move it, or pass another --out."
    )


def _write_report(report_module: ModuleType, content: object, report_path: Path, chart_path: Path) -> None:
    """Render `content` with `bench.report` or `bench.fidelity_report`, and replace both files atomically."""
    with replace_files_atomically(report_path.parent) as staging_directory:
        markdown = report_module.format_markdown(content, chart_path.name)
        (staging_directory / report_path.name).write_text(markdown, encoding="utf-8")
        report_module.draw_chart(content, staging_directory / chart_path.name)
