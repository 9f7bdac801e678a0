"""The nodes' inputs, and their conversion to `Options`.

A saved workflow stores widget values by position, and gets the default for a widget that it lacks. A new input must
therefore come last, with a default that changes no image.
"""

import hashlib
import re
from functools import partial
from pathlib import Path
from typing import Any

from s2fast.errors import OptionError
from s2fast.guidance.mask_pool import build_mask_pool
from s2fast.integrations.comfyui.block_discovery import find_trunk_lists
from s2fast.integrations.comfyui.block_dropper import MODEL_NAME
from s2fast.integrations.comfyui.runner import PATCH_KEY
from s2fast.integrations.comfyui.sampling import LOGGER, ModelPatcher, run_sampler
from s2fast.options import DEFAULTS, PRESETS, Mask, Options, S2Scale
from s2fast.runtime.transformer import TransformerHandle, TransformerSpec
from s2fast.settings import ModelInfo, Settings, read_settings

SAMPLER_SEED = -1  # the value of the `s2_seed` widget that means "generator"
SETTINGS_DIRECTORY = "s2fast"  # its key in `folder_paths`, and its name in ComfyUI's `models`
# ComfyUI runs its own blocks, so these options of `compile` have no effect.
UNUSED_OPTIONS = ("backend", "attention", "cuda_graphs", "parallel", "quantization", "attention_density")
PRESET_NOTE = "8-bit layers and sparse attention do not apply in ComfyUI, which runs its own blocks"

type InputSpec = tuple[str | list[str], dict[str, object]]

MODEL_INPUT: InputSpec = "MODEL", {"tooltip": "A diffusion transformer. U-Nets such as SDXL are not supported."}


class _ModelPatchNode:
    CATEGORY, FUNCTION, RETURN_TYPES = "advanced/guidance", "patch", ("MODEL",)
    OUTPUT_TOOLTIPS = ("The model, which samplers now run with S²-Guidance.",)


class S2GuidanceNode(_ModelPatchNode):
    DESCRIPTION = "S²-Guidance for diffusion transformers: CFG, plus a correction from the model with blocks dropped."

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, dict[str, InputSpec]]:
        def make_float_input(default: float, tooltip: str, minimum: float = 0.0, maximum: float = 1.0) -> InputSpec:
            return "FLOAT", {"default": default, "min": minimum, "max": maximum, "step": 0.01, "tooltip": tooltip}

        scale_tooltip = "ω, the strength of the correction. 0 disables S²."
        interval_tooltip = "Where S² {} in the model's noise schedule, from 0 (pure noise) to 1 (the clean image)."
        seed_tooltip = "The seed of the order in which blocks are dropped. -1 derives it from the sampler's seed."
        budget_tooltip = (
            "The fraction of the steps that run the model. The others are forecast, which is approximate. 1 leaves "
            "it to the preset."
        )
        preset_tooltip = (
            "exact: no approximation. fast: drops only late blocks, and computes the correction at every second step. "
            f"turbo: drops only late blocks, and forecasts most steps. The presets' {PRESET_NOTE}."
        )
        protect_tooltip = (
            "Blocks that are never dropped, counted from 0, with double blocks before single blocks: for example "
            "'0-2, 18', or 'none'. If empty, the first and the last block of each list."
        )
        return {
            "required": {
                "model": MODEL_INPUT,
                "s2_scale": make_float_input(Options().max_s2_scale, scale_tooltip, maximum=10.0),
                "drop_ratio": make_float_input(Options.drop_ratio, "The fraction of the blocks that a step drops."),
                "start": make_float_input(Options.interval[0], interval_tooltip.format("starts")),
                "stop": make_float_input(Options.interval[1], interval_tooltip.format("stops")),
                "s2_seed": (
                    "INT",
                    {"default": SAMPLER_SEED, "min": SAMPLER_SEED, "max": 2**32 - 1, "tooltip": seed_tooltip},
                ),
            },
            "optional": {
                "step_budget": make_float_input(1.0, budget_tooltip, minimum=0.01),
                "preset": (list(PRESETS), {"default": Options.preset, "tooltip": preset_tooltip}),
                "protect": ("STRING", {"default": "", "tooltip": protect_tooltip}),
            },
        }

    def patch(
        self,
        model: ModelPatcher,
        s2_scale: S2Scale,
        drop_ratio: float,
        start: float,
        stop: float,
        s2_seed: int,
        step_budget: float = 1,
        preset: str = Options.preset,
        protect: str = "",
    ) -> tuple[ModelPatcher]:
        """Return a clone of `model` that is sampled with S²-Guidance."""
        values: dict[str, Any] = {
            "protect": parse_protect(protect),
            "s2_seed": "generator" if s2_seed == SAMPLER_SEED else s2_seed,
            "step_budget": None if step_budget == 1 else step_budget,
        }
        return (_patch_model(model, Options(s2_scale, drop_ratio, interval=(start, stop), preset=preset, **values)),)


class S2SettingsNode(_ModelPatchNode):
    DESCRIPTION = "S²-Guidance with the options of a settings file from s2fast compare, calibrate or save_settings."

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, dict[str, InputSpec]]:
        tooltip = f"A file in models/{SETTINGS_DIRECTORY}. Set the sampler's steps and cfg to those in the file."
        return {"required": {"model": MODEL_INPUT, "settings": (list_settings_files(), {"tooltip": tooltip})}}

    @classmethod
    def IS_CHANGED(cls, settings: str, **_: object) -> str:
        """Return a hash of the file, so that ComfyUI runs the node again after an edit."""
        return hashlib.sha256(get_settings_path(settings).read_bytes()).hexdigest()

    def patch(self, model: ModelPatcher, settings: str) -> tuple[ModelPatcher]:
        """Return a clone of `model` that is sampled with the options in the file named `settings`."""
        content = read_settings(get_settings_path(settings))
        values = {"s2_seed": "generator", **content.options}
        unused_values = {name: values.pop(name, None) for name in UNUSED_OPTIONS}
        if items := [f"{name}={x!r}" for name, x in unused_values.items() if x not in (None, DEFAULTS[name])]:
            LOGGER.warning("%s has options that do not apply in ComfyUI: %s.", settings, ", ".join(items))
        return (_patch_model(model, Options(**values), content),)


def parse_protect(text: str) -> Mask | None:
    """Return the indices in a text such as "0-2, 18". An empty text gives None, and "none" no indices."""
    if (items := str(text).lower().replace(",", " ").split()) in ([], ["none"]):
        return () if items else None
    indices: list[int] = []
    for item in items:
        match = re.fullmatch(r"([0-9]{1,4})(?:-([0-9]{1,4}))?", item)
        if not match or not (item_indices := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise OptionError(f"protect must be empty, 'none', or block indices such as '0-2, 18', not {text!r}.")
        indices += item_indices
    return tuple(indices)


def list_settings_files() -> list[str]:
    """Return the JSON files in `models/s2fast`, and in the `s2fast` directories of `extra_model_paths.yaml`."""
    import folder_paths

    folder_paths.add_model_folder_path(SETTINGS_DIRECTORY, str(Path(folder_paths.models_dir, SETTINGS_DIRECTORY)))
    return [name for name in folder_paths.get_filename_list(SETTINGS_DIRECTORY) if name.lower().endswith(".json")]


def get_settings_path(name: str) -> Path:
    """Return the path of a listed file. ComfyUI does not validate `name` if it is the output of another node."""
    import folder_paths

    if name not in list_settings_files():
        raise OptionError(
            f"settings must be the name of a JSON file in ComfyUI's models/{SETTINGS_DIRECTORY}, not {name!r}. Copy "
            "the file there."
        )
    return Path(folder_paths.get_full_path_or_raise(SETTINGS_DIRECTORY, name))


def _patch_model(model: ModelPatcher, options: Options, settings: Settings | None = None) -> ModelPatcher:
    from comfy.patcher_extension import WrappersMP

    diffusion_model = getattr(model.model, "diffusion_model", model.model)
    spec = TransformerSpec(find_trunk_lists(diffusion_model, type(model.model).__name__), passthrough=None)
    list_lengths = TransformerHandle(MODEL_NAME, diffusion_model, spec).block_list_lengths
    if settings:
        settings.validate_model(ModelInfo(block_count=sum(list_lengths)), options)
    if options.max_s2_scale:  # raises now if the options give no valid pool
        build_mask_pool(list_lengths, options)
    if options.preset != Options.preset:
        LOGGER.info("preset=%r: %s.", options.preset, PRESET_NOTE)
    patched = model.clone()
    patched.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, PATCH_KEY)  # a second node replaces the first
    if options.drops_blocks:
        patched.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, PATCH_KEY, partial(run_sampler, options, spec, settings))
    return patched


NODE_CLASS_MAPPINGS = {"S2FastGuidance": S2GuidanceNode, "S2FastSettings": S2SettingsNode}
NODE_DISPLAY_NAME_MAPPINGS = {
    "S2FastGuidance": "S²-Guidance (s2fast)",
    "S2FastSettings": "S²-Guidance from settings (s2fast)",
}
