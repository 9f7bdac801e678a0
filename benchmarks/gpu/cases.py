"""The cases of the speed stage and their targets, which are for an H100 in bf16."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

# This module must not import s2fast or PyTorch: a worker imports it before it sets its environment variables.
COMPILED_S2, STOCK_CFG, CALLBACK = "compiled-s2", "stock-cfg", "s2fast-callback"
FP8, FP8_CACHE = "compiled-fp8", "compiled-fp8-cache"
FAST, TURBO, EAGER = "s2fast-fast", "s2fast-turbo", "s2fast-eager"
IDEAL_CACHE = "ideal-cache"  # derived from the time of `FP8`: a cache that has no overhead
LORA_CHANGES = ("s2fast-lora-switch", "s2fast-lora-weight", "s2fast-lora-scale")
MIN_COPY_BANDWIDTH_FRACTION = 0.8
MAX_FIRST_CALL_SECONDS = 15


@dataclass(frozen=True)
class Target:
    """The median time of `baseline` divided by that of `method` must be at least `min_speedup`."""

    method: str
    baseline: str
    min_speedup: float


FAMILY_METHODS = ("s2fast", CALLBACK, STOCK_CFG, COMPILED_S2)
FAMILY_TARGETS = (Target("s2fast", COMPILED_S2, 1.15), Target(CALLBACK, COMPILED_S2, 1.15))
FASTER_THAN_CFG = Target("s2fast", STOCK_CFG, 1)


@dataclass(frozen=True)
class Case:
    """The work of one worker process.

    Attributes:
        memory_gib: An estimate of the worker's peak GPU memory, including its CUDA context.
        model: A key of `MODEL_CONFIGS`, if it differs from `name`.
        step_count, depth, size: Overrides of the model's usual steps, blocks and output size.
        step_counts: In a case of the presets, the methods that run fewer steps than the model's default.
        methods: Timed in this order, `repeat_count` times. "s2fast" precedes the baselines that use its masks.
        warmup_call_count: Full calls of "s2fast" before it is timed.
        benchmark: "module:class" of the benchmark, which only the worker imports.
    """

    name: str
    memory_gib: float
    model: str | None = None
    step_count: int | None = None
    step_counts: Mapping[str, int] = field(default_factory=dict)
    depth: int | None = None
    size: Mapping[str, int] = field(default_factory=dict)
    methods: Sequence[str] = FAMILY_METHODS
    targets: Sequence[Target] = FAMILY_TARGETS
    repeat_count: int = 3
    warmup_call_count: int = 1
    benchmark: str = "benchmarks.gpu.pipelines:PipelineBenchmark"


def _make_cfg_case(name: str, memory_gib: float, **fields: Any) -> Case:
    return Case(name, memory_gib, targets=(*FAMILY_TARGETS, FASTER_THAN_CFG), **fields)


def _make_preset_case(model: str, memory_gib: float, min_fast_speedup: float, **fields: Any) -> Case:
    """The baselines are timed first, so that a GPU that heats up does not favor the presets."""
    targets = (
        Target(FAST, COMPILED_S2, min_fast_speedup),
        Target(FAST, FP8, 1.4),
        Target(TURBO, COMPILED_S2, 5),
        Target(TURBO, FP8_CACHE, 2),
        Target(TURBO, IDEAL_CACHE, 2),
    )
    fields |= {
        "methods": (COMPILED_S2, FP8, FP8_CACHE, FAST, TURBO),
        "benchmark": "benchmarks.gpu.presets:PresetBenchmark",
    }
    return Case(f"{model}-presets", memory_gib, model, targets=targets, **fields)


SIZE_512 = {"height": 512, "width": 512}
# In order of importance. A timeout loses the last cases.
CASES = (
    _make_preset_case("sd3-medium", 20, 2),
    _make_preset_case(
        "wan-1.3b", 24, 2.5, step_counts={COMPILED_S2: 5, FP8: 5, FP8_CACHE: 10, FAST: 10}, repeat_count=1
    ),
    Case(
        "sd3-medium",
        8,
        methods=(*FAMILY_METHODS, "compiled-cfg"),
        targets=(Target("s2fast", COMPILED_S2, 1.3), Target(CALLBACK, COMPILED_S2, 1.15), FASTER_THAN_CFG),
        repeat_count=2,
    ),
    _make_cfg_case("wan-1.3b", 9, step_count=4, repeat_count=2),
    Case("kernels", 4, targets=(), benchmark="benchmarks.gpu.kernels:KernelBenchmark"),
    Case("gemms", 4, targets=(), benchmark="benchmarks.gpu.matmul:MatmulBenchmark"),
    Case("sd3-medium-512", 6, "sd3-medium", size=SIZE_512),
    Case("flux", 6, step_count=10, depth=6),
    # "auto" captures a pass after 12 runs with one prompt length. `EAGER` bounds the time with a new length.
    Case("qwen-image", 6, step_count=10, depth=5, methods=(*FAMILY_METHODS, EAGER), warmup_call_count=13),
    Case("z-image", 6, step_count=10, depth=5),
    Case("flux2-klein-4b", 5, step_count=10, depth=6),
    Case("ltx-video", 4, step_count=5, depth=8),
    Case("ltx-2", 6, step_count=5, depth=4),
    Case("cogvideox-2b", 5, step_count=4, depth=6, repeat_count=2),
    Case("hunyuan-video", 9, step_count=3, depth=4, size={"height": 480, "width": 832, "frames": 81}, repeat_count=2),
    Case("sana", 5, step_count=10),
    Case("pixart-sigma", 4, step_count=10),
    Case(
        "dit-xl",  # its pipeline takes no callback
        3,
        step_count=10,
        methods=("s2fast", STOCK_CFG, "stock-s2", COMPILED_S2),
        targets=(FAMILY_TARGETS[0], Target("s2fast", "stock-s2", 2)),
    ),
    Case(
        "sd3-lora",
        6,
        "sd3-medium",
        step_count=10,
        # The "s2fast" call follows the switch, so it sees no change of the adapters.
        methods=(LORA_CHANGES[0], "s2fast", *LORA_CHANGES[1:], STOCK_CFG),
        targets=(),
        repeat_count=2,
        benchmark="benchmarks.gpu.pipelines:LoraBenchmark",
    ),
    Case(
        "sd3-torchao-fp8",
        7,
        "sd3-medium",
        methods=("s2fast", COMPILED_S2),
        targets=(),
        repeat_count=2,
        benchmark="benchmarks.gpu.pipelines:TorchaoFp8Benchmark",
    ),
    Case("sd3-first-call", 6, "sd3-medium", targets=(), benchmark="benchmarks.gpu.pipelines:FirstCallBenchmark"),
    _make_cfg_case("sd3.5-medium", 8, step_count=10, repeat_count=2),
    _make_cfg_case("sd3.5-large", 6, step_count=10, depth=5),
    Case("flux2", 12, step_count=6, depth=4, repeat_count=2),
    _make_cfg_case("wan-14b", 15, step_count=2, depth=4, repeat_count=2),
)
