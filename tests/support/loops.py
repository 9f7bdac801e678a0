"""Helpers that give a pipeline a custom class or a custom denoising loop."""

import inspect
import sys
import textwrap


def subclass_pipeline(case, **namespace):
    """Change the class of `case.pipe` to a subclass with the attributes in `namespace`, and return `case`."""
    case.pipe.__class__ = type("Custom", (type(case.pipe),), namespace)
    return case


def edit_pipeline_loop(case, old="", new=""):
    """Subclass `case.pipe` with a copy of its `__call__` in which `new` replaces `old`, like a community pipeline."""
    cls = type(case.pipe)
    source = textwrap.dedent(inspect.getsource(cls.__call__))
    assert old in source
    namespace = vars(sys.modules[cls.__module__]) | {"__name__": "community"}
    exec(source.replace(old, new), namespace)
    return subclass_pipeline(case, __call__=namespace["__call__"])


CFG_FORMULA = "noise_pred_uncond + self.guidance_scale * (noise_pred_text - noise_pred_uncond)"
