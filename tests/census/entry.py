"""The facts about a pipeline that the oracle needs. s2fast receives none of them."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field

from tests.census import families


@dataclass(frozen=True)
class Mode:
    """One way to call a pipeline, such as with or without CFG.

    Attributes:
        arguments: Overrides of the case's call arguments.
        calls: The transformer calls of one step, or a function that returns them for a step index. Each call is a
            string with one letter for each equal chunk of its batch: "c" for cond, "u" for uncond, "p" for any other.
        uncond_weight: The weight of uncond in the loop's sum, which is 1 − λ in standard CFG. The oracle divides the
            correction by it and adds that to uncond only. If None, the oracle adds the correction to every chunk.
        guider_configs: Overrides of each guider's config, by component name.
        corrects_guider_output: Whether the oracle adds the correction to the result of `guider`, and to no chunk.
    """

    arguments: dict = field(default_factory=dict)
    calls: tuple[str, ...] | Callable[[int], tuple[str, ...]] = ("c",)
    uncond_weight: float | None = None
    guider_configs: dict[str, dict] = field(default_factory=dict)
    corrects_guider_output: bool = False


@dataclass(frozen=True)
class Entry:
    """One pipeline of the census.

    Attributes:
        build: Returns a `PipelineCase` with at least 4 steps, whose output is latents if the pipeline can return them.
        blocks: For each droppable block list, in execution order, the arguments that a dropped block returns: one name
            if its output is a tensor, or a tuple of names if it is a tuple.
        modes: By name. They include "CFG on" and "CFG off" if the pipeline has both.
        is_outside_steps: Returns whether a transformer call with these keyword arguments belongs to no step, like a
            call that only fills a cache.
        sensitive: Whether the model amplifies fp32 rounding errors beyond the tolerance, for example by a cast to bf16.
    """

    build: Callable
    blocks: dict[str, str | tuple[str, ...]]
    modes: dict[str, Mode]
    is_outside_steps: Callable[[dict], bool] = lambda kwargs: False
    sensitive: bool = False

    def build_case(self, mode):
        """Return a new case with the guiders of `mode`, and without a progress bar."""
        case = self.build()
        case.pipe.set_progress_bar_config(disable=True)
        for name, config in mode.guider_configs.items():
            case.pipe.update_components(**{name: getattr(case.pipe, name).new(**config)})
        return case


def load_entries():
    """Return the entries of all modules in `families`, by pipeline class name."""
    modules = (
        importlib.import_module(f"{families.__name__}.{x.name}") for x in pkgutil.iter_modules(families.__path__)
    )
    return {name: entry for module in modules for name, entry in module.ENTRIES.items()}
