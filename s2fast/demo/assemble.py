"""Builds pipelines without text encoders or a VAE."""

from inspect import signature

import diffusers

from s2fast.pipelines.components import Pipeline


def assemble_pipeline(class_name: str, /, **components: object) -> Pipeline:
    """Return an instance of `diffusers.<class_name>`, with None for each required component that is omitted."""
    cls = getattr(diffusers, class_name)
    required_names = [name for name, x in signature(cls).parameters.items() if x.default is x.empty]
    return cls(**dict.fromkeys(required_names) | components)
