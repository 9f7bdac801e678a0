"""Finds a pipeline's components and capabilities by inspection, so a new pipeline class needs no registration."""

import re
from inspect import signature, unwrap
from typing import Any

from torch import nn

from s2fast.description import Description
from s2fast.errors import UnsupportedError
from s2fast.pipelines.arguments import get_stock_class
from s2fast.utils.module_inspection import is_third_party, unwrap_model

# diffusers registers the attributes of these objects at run time.
type Pipeline = Any
type Scheduler = Any
type Guider = Any


def find_transformers(pipe: Pipeline, description: Description) -> dict[nn.Module, str]:
    """Return each transformer of `pipe` with its attribute name.

    They are selected by `description`, or else by attribute name, or else by class name. Any other component of the
    same class is included, unless it is a ControlNet.
    """
    # A copy, since this runs before the lock is held, while another thread's call may add attributes.
    modules = {name: value for name, value in vars(pipe).copy().items() if isinstance(value, nn.Module)}
    classes = {name: type(unwrap_model(module)) for name, module in modules.items()}
    names = (
        description.transformers
        or [name for name in modules if "transformer" in name]
        or [name for name in modules if "encoder" not in name and re.search("Transformer|DiT", classes[name].__name__)]
    )
    selected = {classes[name] for name in names if name in modules}
    return {module: name for name, module in modules.items() if classes[name] in selected and "controlnet" not in name}


def find_controlnets(pipe: Pipeline) -> list[nn.Module]:
    """Return the ControlNets of `pipe`, with each multi-ControlNet replaced by its members."""
    modules = (value for name, value in vars(pipe).items() if "controlnet" in name and isinstance(value, nn.Module))
    return [controlnet for module in modules for controlnet in getattr(module, "nets", [module])]


def find_schedulers(pipe: Pipeline) -> list[Scheduler]:
    """Return the distinct schedulers of `pipe`."""
    candidates = (value for name, value in vars(pipe).items() if "scheduler" in name)
    return list({id(value): value for value in candidates if callable(getattr(type(value), "step", None))}.values())


def find_guider_names(pipe: Pipeline) -> list[str]:
    return [name for name, value in vars(pipe).items() if "guider" in name and hasattr(value, "prepare_models")]


def is_modular(pipe: Pipeline) -> bool:
    return any(cls.__name__ == "ModularPipeline" for cls in type(pipe).__mro__)


def find_modular_blocks(pipe: Pipeline) -> list[Any]:
    """Return the blocks of a modular pipeline at every level, or an empty list for another pipeline."""
    blocks = [value for value in vars(pipe).values() if hasattr(value, "sub_blocks")] if is_modular(pipe) else []
    for block in blocks:  # the list grows
        blocks += block.sub_blocks.values()
    return blocks


def has_custom_loop(pipe: Pipeline, base_class: type | None = None) -> bool:
    """Return whether the `__call__` of `pipe`, or of one of its modular blocks, is from outside diffusers.

    With `base_class`, its `__call__` is tested instead of that of `pipe`.
    """
    classes = base_class or get_stock_class(pipe), *map(type, find_modular_blocks(pipe))
    return any(is_third_party(cls.__call__) for cls in classes)


def require_transformer(cls: type) -> None:
    """Raise `UnsupportedError` unless the pipeline class `cls` can be loaded and has a transformer."""
    if cls.__module__.startswith("diffusers.utils.dummy"):
        packages = cls._backends  # type: ignore[attr-defined]
        raise UnsupportedError(f"{cls.__name__} requires the packages {packages}. Install those that are missing.")
    if not any("transformer" in name for name in signature(cls).parameters):
        raise UnsupportedError(f"{cls.__name__} has no transformer. Use a diffusion transformer's pipeline.")


def get_raw_output_type(cls: type) -> str | None:
    """Return the `output_type` with the least postprocessing, or None if `cls.__call__` has no such parameter.

    That is `"pt"` for a pipeline that cannot return latents, such as DiT's.
    """
    call = unwrap(cls.__call__)
    constants = [x for value in call.__code__.co_consts for x in (value if type(value) is tuple else [value])]
    if "latent" in constants and cls.__name__ != "QwenImageLayeredPipeline":  # which accepts "latent", but then fails
        return "latent"
    return "pt" if "output_type" in signature(call).parameters else None
