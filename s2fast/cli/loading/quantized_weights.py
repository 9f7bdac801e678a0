"""Rejects quantized weight files whose scales the libraries would ignore. FP8 weights without scales are accepted."""

import re
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path

from safetensors import safe_open
from torch import nn

from s2fast.cli.loading.model_files import find_local_file, list_weight_files
from s2fast.errors import OptionError
from s2fast.utils.atomic_io import read_json

# The keys of ComfyUI, ModelOpt, compressed-tensors, block-wise FP8, torchao, quanto, bitsandbytes, GPTQ and Nunchaku.
QUANTIZATION_KEY_PATTERN = re.compile(
    r"scale_weight|weight(\._?|_)scale|scale_inv|scaled_fp8|comfy_quant|(\b|_)(absmax|SCB|qweight|qdata|wscales)\b"
)
QUANTIZED_DTYPE_PATTERN = re.compile(r"F[468](_.*)?|[IU]\d+")  # of safetensors' dtype names
# A scale maps a matrix's largest value to that of its FP8 format, at least 240. Rounding the scale can halve that.
MIN_SCALED_MAXIMUM = 120
SAMPLED_MATRIX_COUNT = 4


def reject_scaled_weights(paths: Iterable[Path], ignored_prefixes: tuple[str, ...] = ()) -> None:
    """Raise `OptionError` if the .safetensors files at `paths`, the shards of one state dict, need scales.

    Keys that start with one of `ignored_prefixes` are not checked.
    """
    with ExitStack() as stack:
        files = {path: stack.enter_context(safe_open(path, "pt")) for path in paths}
        paths_by_key = {
            key: path
            for path, file in files.items()
            for key in file.keys()  # noqa: SIM118
            if not key.startswith(ignored_prefixes)
        }
        key = _find_quantization_key({key: files[path] for key, path in paths_by_key.items()})
    if key:
        raise OptionError(
            f"{paths_by_key[key]} is quantized with scales (see its tensor {key}), which diffusers would ignore. "
            "Select unquantized weights, or FP8 weights without scales."
        )


def reject_unscaled_model(model: nn.Module, source: str, subdirectory: str = "") -> None:
    """Raise `OptionError` if `from_pretrained` has loaded `model` from quantized files without applying the scales.

    `source` is the directory or Hub name that has the files of `model` in `subdirectory`.
    """
    from transformers import PreTrainedModel
    from transformers.quantizers import AutoHfQuantizer

    config_name = Path(subdirectory, "config.json").as_posix()
    if getattr(model, "hf_quantizer", None) or not (config_path := find_local_file(source, config_name)):
        return
    if isinstance(model, PreTrainedModel):
        # transformers removes the quantizer of a model that it has dequantized, and ignores an unknown method.
        config = read_json(config_path)
        quantization = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
        if quantization and AutoHfQuantizer.supports_quant_method(quantization):
            return
    reject_scaled_weights(list_weight_files(config_path.parent))


def _find_quantization_key(files_by_key: Mapping[str, safe_open]) -> str | None:
    """Return the key of a scale, or of a weight that needs one. Return None if there is none."""
    if key := next(filter(QUANTIZATION_KEY_PATTERN.search, files_by_key), None):
        return key
    slices = {key: file.get_slice(key) for key, file in files_by_key.items() if key.endswith(".weight")}
    matrix_dtypes = {
        key: tensor.get_dtype()
        for key, tensor in slices.items()
        if len(tensor.get_shape()) > 1 and QUANTIZED_DTYPE_PATTERN.fullmatch(tensor.get_dtype())
    }
    # Under any other name, a scale is a third tensor in a quantized layer.
    for key in files_by_key:
        layer, _, name = key.rpartition(".")
        if name not in ("weight", "bias") and f"{layer.removesuffix('.weight')}.weight" in matrix_dtypes:
            return key
    if key := next((key for key, dtype in matrix_dtypes.items() if not dtype.startswith("F8")), None):
        return key
    # If the scales are stored anywhere else, only the values show it.
    sampled_keys = list(matrix_dtypes)[:: max(1, len(matrix_dtypes) // SAMPLED_MATRIX_COUNT)]
    if all(files_by_key[key].get_tensor(key).bfloat16().abs().max() >= MIN_SCALED_MAXIMUM for key in sampled_keys):
        return next(iter(sampled_keys), None)
    return None
