"""Helpers that run single blocks, stock or fused, on the arguments that they get in a pipeline call."""

from contextlib import ExitStack

import torch
from diffusers.models.attention_processor import JointAttnProcessor2_0

import s2fast
from s2fast.blocks.fused.models import FUSED_BLOCK_SPECS
from s2fast.blocks.optimizer import BlockOptimizer
from s2fast.options import Options


@torch.no_grad()
def randomize_norms(model):
    """Perturb the norms' weights and biases, whose initial values of 1 and 0 would hide a mix-up between them."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if "norm" in name and parameter.ndim == 1:
            parameter += 0.3 * torch.randn(parameter.shape, generator=generator).to(parameter)


def find_fusable_blocks(case):
    """Return the modules of `case.model` whose class has a fused block, including VACE's side blocks."""
    class_names = {name for spec in FUSED_BLOCK_SPECS for name in spec.module_classes[""].split()}
    return [x for x in case.model.modules() if type(x).__name__ in class_names]


def record_block_calls(case):
    """Call the stock pipeline, and return the `(args, kwargs)` of each fusable block's last call, by block."""
    calls = {}

    def record_call(block, args, kwargs):
        calls[block] = args, kwargs

    with ExitStack() as hooks:
        for block in find_fusable_blocks(case):
            hooks.enter_context(block.register_forward_pre_hook(record_call, with_kwargs=True))
        case()
    return calls


def build_fused_overrides(case, context, self_check_results):
    """Return the forward overrides that `backend="fused"` installs on the blocks of `case` in `context`."""
    optimizer = BlockOptimizer(Options(backend="fused"), self_check_results, s2fast.Run(0, 0))
    return optimizer.build_overrides(case.model, find_fusable_blocks(case), context, {})


class HalvingProcessor(JointAttnProcessor2_0):
    """A custom attention processor whose outputs are half of the stock processor's."""

    def __call__(self, *args, **kwargs):
        return tuple(x / 2 for x in super().__call__(*args, **kwargs))
