"""Resolves and loads MODEL: a Hub name, a diffusers directory, a single-file checkpoint, or the bundled model."""

from collections.abc import Collection, Container, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch.torch_version import TorchVersion

from s2fast.cli.console import disable_loading_progress_bars, is_out_of_memory, summarize_error
from s2fast.cli.loading.checkpoints import infer_base_model, load_checkpoint_components
from s2fast.cli.loading.inputs import select_pipeline_class
from s2fast.cli.loading.pipeline_spec import PipelineSpec, get_pipeline_spec
from s2fast.cli.loading.quantized_weights import reject_unscaled_model
from s2fast.description import Description
from s2fast.errors import OptionError, S2FastError
from s2fast.pipelines.components import Pipeline, require_transformer
from s2fast.pipelines.settings_checks import get_transformer_info
from s2fast.settings import ModelInfo
from s2fast.utils.garbage_collection import disable_garbage_collection
from s2fast.utils.patching import patch_attribute

DEMO_MODEL_NAME = "demo"


@dataclass(frozen=True)
class ModelSource:
    """A model whose `model_index.json` has been read, but whose weights are not loaded.

    Attributes:
        name: MODEL as the user typed it.
        base: The Hub name or directory that has the index. None for the bundled model.
        index_entries: `[library, class name]` for each component in the index, or `[None, None]` if it was not saved.
        pipeline_class: The class in the index, or the variant of it that takes the command's input media.
    """

    name: str
    base: str | None
    index_entries: dict[str, list[Any]]
    pipeline_class: Any
    spec: PipelineSpec

    @property
    def components(self) -> dict[str, list[str]]:
        """`[library, class name]` for each component that was saved."""
        return {name: entry for name, entry in self.index_entries.items() if entry != [None, None]}

    def load_pipeline(self, dtype: torch.dtype, component_names: Container[str] | None = None) -> Pipeline:
        """Return the pipeline, on the CPU. If `component_names` is set, all other components are None."""
        if self.base is None:
            from s2fast.demo.cli_pipeline import load_cli_pipeline

            return self._set_name(load_cli_pipeline(self.pipeline_class, dtype))
        selected = {
            name: entry for name, entry in self.components.items() if component_names is None or name in component_names
        }
        dtypes = {"default": dtype} | dict.fromkeys(self.spec.fp32_components, torch.float32)
        with translate_loading_errors(self.name):
            is_checkpoint = self.base != self.name
            overrides = (
                load_checkpoint_components(Path(self.name), self.base, selected, dtypes) if is_checkpoint else {}
            )
        with translate_loading_errors(self.base), patch_numpy_linspace():
            # `from_pretrained` requires an explicit None for each component that it should not load.
            parameter_names = signature(self.pipeline_class).parameters.keys()
            overrides |= dict.fromkeys((self.index_entries.keys() & parameter_names) - selected.keys())
            dtype_argument = {_get_dtype_parameter_name(): dtypes}
            pipe = self.pipeline_class.from_pretrained(self.base, use_safetensors=True, **dtype_argument, **overrides)
            for name in selected:
                if name not in overrides and isinstance(component := getattr(pipe, name, None), torch.nn.Module):
                    reject_unscaled_model(component, self.base, name)
        return self._set_name(pipe)

    def read_model_info(self, description: Description) -> ModelInfo:
        """Return what `get_model_info` returns for the loaded pipeline, without loading any weights."""
        from accelerate import init_empty_weights
        from diffusers.pipelines.pipeline_loading_utils import simple_get_class_obj

        from s2fast.demo.model import create_transformer

        with torch.random.fork_rng(devices=[]), init_empty_weights(), translate_loading_errors(self.name):
            if self.base is None:
                return get_transformer_info(create_transformer(), self.name, description)
            name = min(description.transformers or (name for name in self.components if "transformer" in name))
            model_class = simple_get_class_obj(*self.components[name])
            model = model_class.from_config(model_class.load_config(self.base, subfolder=name))
        return get_transformer_info(model, self.name, description)

    def _set_name(self, pipe: Pipeline) -> Pipeline:
        """Set `pipe.name_or_path`, by which a settings file identifies the model. For a checkpoint it was `base`."""
        pipe.register_to_config(_name_or_path=self.name)
        return pipe


def _get_dtype_parameter_name() -> str:
    """diffusers 0.37 ignores `dtype` in `from_pretrained`, and 0.40 deprecates `torch_dtype`."""
    import diffusers

    return "dtype" if TorchVersion(diffusers.__version__) >= "0.40" else "torch_dtype"


def patch_numpy_linspace() -> AbstractContextManager[None]:
    """Return a context in which `np.linspace` converts tensor arguments to arrays.

    The constructors of diffusers' Helios schedulers pass tensors as endpoints, which raises TypeError in NumPy 2.6.
    """
    original_linspace: Any = np.linspace

    def call_linspace(*args: Any, **kwargs: Any) -> Any:
        return original_linspace(*(arg.numpy() if isinstance(arg, torch.Tensor) else arg for arg in args), **kwargs)

    return patch_attribute([np], "linspace", lambda *_: call_linspace)


# Importing a pipeline allocates millions of long-lived objects, which the collector would traverse many times.
@disable_garbage_collection()
def resolve_model(name: str, base: str | None = None, input_names: Collection[str] | None = ()) -> ModelSource:
    """Return the `ModelSource` for MODEL and `--base`. An unsupported model raises before any weights are downloaded.

    `input_names` has the input flags that are set, such as "image". It is None if the pipeline will not be called.
    """
    disable_loading_progress_bars()
    if Path(name).is_file():
        with translate_loading_errors(name):
            base = base or infer_base_model(Path(name))
    elif base:
        raise OptionError(f"--base {base} requires a checkpoint as MODEL, but {name} is not a file. Omit the flag.")
    else:
        base = None if name == DEMO_MODEL_NAME and not Path(name, "model_index.json").exists() else name
    saved_class, index_entries = _read_model_index(base)
    pipeline_class = saved_class if input_names is None else select_pipeline_class(saved_class, input_names)
    spec = get_pipeline_spec(pipeline_class)
    if base is None:
        from s2fast.demo.cli_pipeline import DEFAULT_ARGUMENTS, IGNORED_ARGUMENTS, get_prompt_arguments

        spec = replace(
            spec,
            get_prompt_arguments=get_prompt_arguments,
            default_arguments=DEFAULT_ARGUMENTS,
            ignored_arguments=IGNORED_ARGUMENTS,
        )
    model = ModelSource(name, base, index_entries, pipeline_class, spec)
    if pipeline_class is not saved_class and (
        unused_components := model.components.keys() - signature(pipeline_class).parameters.keys()
    ):
        raise OptionError(
            f"These inputs require {pipeline_class.__name__}, which would run {name} without its "
            f"{min(unused_components)}. Omit the input flags."
        )
    return model


@contextmanager
def translate_loading_errors(name: str) -> Iterator[None]:
    """Re-raise errors from loading the path or Hub name `name` as `OptionError`, and reject non-safetensors files.

    The libraries raise exceptions of any class for weights that are corrupt or belong to another model.
    """
    if Path(name).is_file():
        require_safetensors(name)
    try:
        yield
    except Exception as error:
        if isinstance(error, S2FastError) or is_out_of_memory(error):
            raise
        for path in (Path(name), *Path(name).glob("**/*.safetensors")):
            if path.is_file() and (message := _find_safetensors_error(path)):
                raise OptionError(f"{path} is truncated or corrupt ({message}). Download it again.") from None
        cause = " ".join(str(error).split())[:500] or type(error).__name__
        hint = "s2fast reads only safetensors weights" if isinstance(error, OSError) else "it may be for another model"
        raise OptionError(f"{name} could not be loaded ({hint}): {cause}") from error


def require_safetensors(file_name: str) -> None:
    if not file_name.endswith(".safetensors"):
        raise OptionError(f"{file_name} is not a .safetensors file. Convert it: s2fast reads no other weight format.")


@contextmanager
def translate_value_errors() -> Iterator[None]:
    """Re-raise `ValueError`, with which diffusers rejects a size or a step count, as `OptionError`."""
    try:
        yield
    except ValueError as error:
        raise OptionError(str(error)) from error


def _read_model_index(base: str | None) -> tuple[type, dict[str, list[Any]]]:
    """Return the pipeline class and the component entries in the `model_index.json` of `base`."""
    import diffusers

    if base is None:
        return diffusers.StableDiffusion3Pipeline, {}
    try:
        index = diffusers.DiffusionPipeline.load_config(base)
        class_name = index["_class_name"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise OptionError(
            f"{base} is neither a diffusers directory, a checkpoint nor a reachable Hub model: {summarize_error(error)}"
        ) from error
    if not isinstance(pipeline_class := getattr(diffusers, str(class_name), None), type):
        raise OptionError(
            f"{base} is a {class_name}, which diffusers {diffusers.__version__} does not have. "
            "Upgrade diffusers, or load the model from Python."
        )
    require_transformer(pipeline_class)
    return pipeline_class, {name: entry for name, entry in index.items() if isinstance(entry, list)}


def _find_safetensors_error(path: Path) -> str | None:
    try:
        with safe_open(path, "pt"):
            return None
    except SafetensorError as error:
        return summarize_error(error)
