"""Specs of common models. An entry needs no trace, and can list parts that a trace misses, such as side blocks."""

from dataclasses import replace
from types import MappingProxyType

from torch import Tensor, nn

from s2fast.runtime.transformer import TransformerSpec
from s2fast.utils.module_inspection import unwrap_model


def _skip_single_stream_block(hidden_states: Tensor, *args: object, **kwargs: object) -> Tensor:
    return hidden_states


def _skip_joint_block(
    hidden_states: Tensor, encoder_hidden_states: Tensor, *args: object, **kwargs: object
) -> tuple[Tensor, Tensor]:
    return encoder_hidden_states, hidden_states


_JOINT_SPEC = TransformerSpec(("transformer_blocks",), _skip_joint_block)
_WAN_SPEC = TransformerSpec(("blocks",), _skip_single_stream_block)
REGISTERED_SPECS = MappingProxyType(
    {
        "SD3Transformer2DModel": _JOINT_SPEC,
        "FluxTransformer2DModel": replace(_JOINT_SPEC, block_lists=("transformer_blocks", "single_transformer_blocks")),
        "QwenImageTransformer2DModel": replace(
            _JOINT_SPEC, host_constant_modules=("pos_embed",), has_variable_length_inputs=True
        ),
        "DiTTransformer2DModel": TransformerSpec(("transformer_blocks",), _skip_single_stream_block),
        "WanTransformer3DModel": _WAN_SPEC,
        "WanVACETransformer3DModel": replace(_WAN_SPEC, side_block_lists=("vace_blocks",)),
    }
)
# Models whose pipelines put cond before uncond in the batch. This is only the initial guess: an incorrect guess repeats
# one step, and doubles the graphs that a warm-up captures.
COND_FIRST_MODELS = ("DiTTransformer2DModel", "ZImageTransformer2DModel")


def get_registered_spec(model: nn.Module) -> TransformerSpec | None:
    return REGISTERED_SPECS.get(_get_diffusers_class_name(model))


def is_cond_first(model: nn.Module) -> bool:
    return _get_diffusers_class_name(model) in COND_FIRST_MODELS


def _get_diffusers_class_name(model: nn.Module) -> str:
    """Return the name of the class that defines the model's forward, or "" if that class is not from diffusers."""
    cls = next(base for base in type(unwrap_model(model)).__mro__ if "forward" in vars(base))
    return cls.__name__ if cls.__module__.startswith("diffusers.") else ""
