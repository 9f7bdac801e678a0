"""Building blocks for `FusedBlockSpec.module_classes`, which lists the classes allowed at each path in a block.

A key is a path as in `named_modules()`, where "" is the root. A value is class names separated by spaces, or one of
`ANY_MODULE` and `OPTIONAL_WEIGHT_RMS_NORM`.
"""

from collections.abc import Mapping

type ModuleClasses = Mapping[str, str]

# The fused forward can call this module, so any class is allowed: a LoRA, quantized or offloaded layer, for example.
ANY_MODULE = "*"
OPTIONAL_WEIGHT_RMS_NORM = "RMSNorm weight-optional"  # "RMSNorm" alone requires a weight

ADA_NORM = {"silu": "SiLU", "linear": ANY_MODULE, "norm": "LayerNorm"}
FEED_FORWARD = {
    "": "FeedForward",
    "net": "ModuleList",
    "net.0": "GELU",
    "net.0.proj": ANY_MODULE,
    "net.1": "Dropout",
    "net.2": ANY_MODULE,
}
PROJECTIONS = {
    **dict.fromkeys(("to_q", "to_k", "to_v", "to_qkv", "to_kv", "to_out.0"), ANY_MODULE),
    "to_out": "ModuleList",
    "to_out.1": "Dropout",
}
JOINT_ATTENTION = {
    **PROJECTIONS,
    **dict.fromkeys(("add_q_proj", "add_k_proj", "add_v_proj", "to_added_qkv", "to_add_out"), ANY_MODULE),
    **dict.fromkeys(("norm_q", "norm_k", "norm_added_q", "norm_added_k"), "RMSNorm"),
}


def prefix_paths(prefix: str, module_classes: ModuleClasses) -> dict[str, str]:
    """Return the `module_classes` of a submodule, with paths relative to the parent that has it at `prefix`."""
    return {f"{prefix}.{path}" if path else prefix: class_names for path, class_names in module_classes.items()}


def remove_fused_projections(module_classes: ModuleClasses) -> dict[str, str]:
    """Return `module_classes` without `to_qkv` and `to_kv`, so that a block with those layers is not fused.

    This is for processors that do not select their projections as `has_fused_projections` predicts.
    """
    return {path: class_names for path, class_names in module_classes.items() if not path.endswith(("to_qkv", "to_kv"))}
