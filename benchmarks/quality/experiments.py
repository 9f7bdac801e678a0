"""The methods and settings to run, grouped by the report's sections."""

from dataclasses import dataclass, field

from s2fast.options import PRESETS, Options

STRONG_S2 = {"s2_scale": 1.0}  # near the bundled model's best ω, where methods differ by more than the seeds do
# The bundled model is too narrow for 8-bit layers.
FAST, TURBO = ({key: x for key, x in PRESETS[name].items() if key != "quantization"} for name in ("fast", "turbo"))
CFG = {"s2_scale": 0.0}
TOYS = "toy-1d", "toy-2d"
LOW_SCALES = 1.0, 1.2, 1.5


@dataclass(frozen=True)
class Experiment:
    """One method at one setting. `scale` is λ, and `options` go to `METHODS[method]`. The fields are JSON keys."""

    task: str
    method: str = "product"
    scale: float = 1.0
    options: dict = field(default_factory=dict)
    steps: int = 16
    fresh_seeds: bool = False  # seeds other than those on which the settings were selected


def build_sections():
    """Return `sections[section][row]`, a list of one experiment or a sweep. Equal experiments are run only once."""
    return {
        "fashion": _build_scale_rows("fashion", _list_s2fast_methods()),
        "few-steps": _build_few_steps_section(),
        "mask-order": _build_mask_order_section(),
        "calibration-choice": _build_calibration_choice_section(),
        "calibration": _build_calibration_section(),
        **{task: _build_scale_rows(task, _list_toy_methods()) for task in TOYS},
        **{f"{task}-sweep": _build_toy_sweep_section(task) for task in TOYS},
        "budget": _build_budget_section(),
        "cheaper": _build_cheaper_section(),
        "confirmation": {
            name: [Experiment("fashion", options=options, fresh_seeds=True)]
            for name, options in (("None", CFG), ("Exact S²", STRONG_S2), ("Fast preset", STRONG_S2 | FAST))
        },
        "rivals": _build_scale_rows("fashion", _list_baseline_methods()),
        "compute": {
            name: [Experiment("fashion", scale=1.2, options=options, steps=n) for n in steps]
            for name, options, steps in (("CFG", CFG, (8, 16, 60)), ("S², ω = 1", STRONG_S2, (8, 16, 20)))
        },
        "ablations": _build_ablations_section(),
    }


def _make_omega_options(value):
    """Return the options for ω. The default is omitted, so that the experiment equals those without options."""
    return {} if value == Options.s2_scale else {"s2_scale": float(value)}


def _format_omega_label(omega):
    return f"S², ω = {omega:g}" if omega else "CFG"


def _build_scale_rows(task, methods):
    return {
        name: [Experiment(task, method, x, options) for x in sweep]
        for name, (method, options, sweep) in methods.items()
    }


def _list_s2fast_methods():
    return {
        "CFG": ("product", CFG, (*LOW_SCALES, 2.0, 3.0)),
        "S², ω = 0.25": ("product", {}, (*LOW_SCALES, 2.0, 3.0)),
        "S², ω = 1": ("product", STRONG_S2, LOW_SCALES),
        "Fast preset, ω = 0.25": ("product", FAST, (1.0, 1.5)),
        "Fast preset, ω = 1": ("product", STRONG_S2 | FAST, LOW_SCALES),
    }


def _list_baseline_methods():
    return {name: _list_s2fast_methods()[name] for name in ("CFG", "S², ω = 1")} | {
        "Naive S², N = 3": ("product", STRONG_S2 | {"masks_per_step": 3}, LOW_SCALES),
        "CFG++": ("cfg_plus_plus", {}, (0.32, 0.45, 0.65)),
        "CFG-Zero*": ("cfg_zero_star", {}, (1.2, 1.5, 2.0)),
        "Autoguidance": ("autoguidance", {}, (1.2, 1.5, 2.0, 3.0)),
        "Skip-layer, block 4": ("product", STRONG_S2 | {"pool": [[4]]}, LOW_SCALES),
        "Skip-layer, block 8": ("product", STRONG_S2 | {"pool": [[8]]}, LOW_SCALES),
        "SEG": ("seg", {"strength": 0.5}, LOW_SCALES),
    }


def _build_few_steps_section():
    return {
        _format_omega_label(omega): [
            Experiment("fashion", scale=x, options=_make_omega_options(omega), steps=n)
            for x in (1.0, 2.0)
            for n in (2, 4, 8)
        ]
        for omega in (0, 0.25, 1, 2)
    }


def _build_mask_order_section():
    rows = {
        f"S², ω = 1, s2_seed={seed!r}": [
            Experiment("fashion", options=STRONG_S2 | {"s2_seed": seed}, steps=n) for n in (4, 16)
        ]
        for seed in (0, "generator")
    }
    return {"CFG": [Experiment("fashion", options=CFG, steps=4)]} | rows


def _build_calibration_choice_section():
    omegas_by_scale = {1.0: (0, 0.25, 0.5, 1, 2), 1.5: (0, 0.25, 0.5, 1), 2.0: (0, 0.25), 3.0: (0, 0.25)}
    return {
        _format_omega_label(omega): [
            Experiment("fashion", scale=x, options=_make_omega_options(omega))
            for x in omegas_by_scale
            if omega in omegas_by_scale[x]
        ]
        for omega in omegas_by_scale[1.0]
    }


def _build_calibration_section():
    methods = {
        "CFG": ("product", CFG),
        _format_omega_label(0.25): ("product", {}),
        "As calibrate suggests": ("calibrated", {}),
    }
    return {
        name: [Experiment("fashion", method, x, options, fresh_seeds=True) for x in (1.0, 1.5, 3.5, 7.0)]
        for name, (method, options) in methods.items()
    }


def _list_toy_methods():
    """Return the toys' methods. SEG is omitted: it blurs an image's queries, which has no effect on one pixel."""
    scales = 1.0, 1.5, 3.0
    return {
        "CFG": ("product", CFG, scales),
        "S², ω = 0.25": ("product", {}, scales),
        "Naive S², N = 3": ("product", {"masks_per_step": 3}, scales),
        "Skip-layer, block 4": ("product", {"pool": [[4]]}, scales),
        "CFG++": ("cfg_plus_plus", {}, (0.25, 0.4)),
        "CFG-Zero*": ("cfg_zero_star", {}, scales[1:]),
        "Autoguidance": ("autoguidance", {}, scales[1:]),
        "Classifier guidance": ("classifier", {}, scales),
    }


def _build_toy_sweep_section(task):
    settings = {"CFG": CFG} | {
        f"{_format_omega_label(omega)}, drop ratio {ratio:g}": {"s2_scale": float(omega), "drop_ratio": ratio}
        for ratio in (0.1, 0.2, 0.3, 0.5)
        for omega in (0.1, 0.25, 1, 2)
    }
    return {
        name: [Experiment(task, scale=x, options=options) for x in (1.5, 3.0)] for name, options in settings.items()
    }


def _build_budget_section():
    return {
        name: [Experiment("fashion", scale=1.2, options=options, steps=steps, fresh_seeds=True)]
        for name, options, steps in (
            ("CFG", CFG, 28),
            ("Exact S²", STRONG_S2, 28),
            ("step_budget=0.5", STRONG_S2 | {"step_budget": 0.5}, 28),
            ("Turbo preset", STRONG_S2 | TURBO, 28),
            ("S² with fewer steps", STRONG_S2, 9),
            ("CFG with fewer steps", CFG, 11),
        )
    }


def _build_rows_without_cfg(settings):
    return {name: [Experiment("fashion", options=options)] for name, options in settings.items()}


def _build_cheaper_section():
    settings = {
        "None": CFG,
        "Exact S²": STRONG_S2,
        "refresh_every=2": STRONG_S2 | {"refresh_every": 2},
        "refresh_every=4": STRONG_S2 | {"refresh_every": 4},
        "drop_from=0.5": STRONG_S2 | {"drop_from": 0.5},
        "refresh_every=2, drop_from=0.5": STRONG_S2 | FAST,
        "Only the last block, which needs no block evaluation": STRONG_S2 | {"protect": [], "pool": [[11]]},
    }
    return _build_rows_without_cfg(settings)


def _build_ablations_section():
    settings = {
        "None": CFG,
        "Exact S²": STRONG_S2,
        **{f"{n} blocks dropped": STRONG_S2 | {"drop_ratio": n / 12} for n in (2, 3)},
        **{f"Interval {a:g} to {b:g}": STRONG_S2 | {"interval": [a, b]} for a, b in ((0, 1), (0.1, 0.5), (0.5, 0.9))},
    }
    return _build_rows_without_cfg(settings) | {
        "Fresh random masks": [Experiment("fashion", "fresh_masks", options=STRONG_S2)]
    }
