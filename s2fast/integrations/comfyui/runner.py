"""Runs a step's passes through ComfyUI's `calc_cond_batch`."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from s2fast.integrations.comfyui.block_dropper import MODEL_NAME, BlockDropper, ModelForward
from s2fast.runtime.plan import ExecutionPlan, make_block_order_error
from s2fast.runtime.runner import DeferredUncond, Runner
from s2fast.runtime.transformer import TransformerHandle
from s2fast.utils.call_args import CallArgs
from s2fast.utils.module_inspection import force_eager, is_compiled

PATCH_KEY = "s2fast"
UNUSED_BLOCK_KEY = PATCH_KEY, 0  # in `patches_replace["dit"]`

type HookArgs = dict[str, Any]  # what ComfyUI passes to a sampler hook


@dataclass
class ModelCall:
    """ComfyUI's arguments for one evaluation.

    Attributes:
        uses_slopes: Whether a prediction is (input − denoised) / sigma, which extrapolates better than the denoised
            image that ComfyUI returns.
        other_predictions: The stacked predictions for all conditionings but the first.
    """

    args: HookArgs
    uses_slopes: bool
    other_predictions: Tensor = field(init=False)

    def to_prediction(self, denoised: Tensor) -> Tensor:
        return (self.args["input"] - denoised) / self._sigma if self.uses_slopes else denoised

    def to_denoised(self, prediction: Tensor) -> Tensor:
        return self.args["input"] - self._sigma * prediction if self.uses_slopes else prediction

    @property
    def _sigma(self) -> Tensor:
        return self.args["sigma"].view(-1, *[1] * (self.args["input"].ndim - 1)).clamp(min=1e-6)


class ComfyUIRunner(Runner):
    """The first argument of each call is a `ModelCall`.

    Args:
        batch_function: Another node's replacement for `calc_cond_batch`.
    """

    def __init__(self, batch_function: Callable[[HookArgs], list[Tensor]] | None) -> None:
        super().__init__()
        self._batch_function = batch_function
        self._is_compiled: bool | None = None  # known once ComfyUI has applied other nodes' object patches
        try:
            from comfy.model_prefetch import pause_malloc_graph
        except ImportError:  # a release without the memory compiler
            pause_malloc_graph = nullcontext
        self.dropper = BlockDropper(pause_malloc_graph)

    def run_plan(self, transformer: TransformerHandle, plan: ExecutionPlan, call_args: CallArgs) -> list[Tensor]:
        call: ModelCall = call_args[0][0]
        args, dropper = call.args, self.dropper
        # A model wrapper may rearrange the batch, as for tiles. No row can then be attributed to a conditioning.
        has_wrapper = "model_function_wrapper" in args["model_options"]
        cond_uuids = set() if has_wrapper else {conditioning["uuid"] for conditioning in args["conds"][0]}
        dropper.begin_evaluation(plan.masks, cond_uuids, batch_size=len(args["input"]))
        images = self._run_pass(transformer, args, dropper.run_full) if plan.masks else self._denoise_latents(args)
        predictions = call.to_prediction(torch.stack(images))
        call.other_predictions = predictions[1:]

        cond_args = args | {"conds": [args["conds"][0], None]}
        subs = [self._run_pass(transformer, cond_args, partial(dropper.run_subnetwork, x))[0] for x in plan.masks]
        dropper.begin_evaluation((), (), batch_size=0)  # frees the prefixes
        return [predictions[0], *map(call.to_prediction, subs)]

    def run_pair(
        self, transformer: TransformerHandle, plan: ExecutionPlan, call_args: CallArgs
    ) -> tuple[Tensor, DeferredUncond]:
        """ComfyUI computes all conditionings in one pass, so the deferred call only returns them."""
        cond, *subs = self.run_plan(transformer, plan, call_args)
        call: ModelCall = call_args[0][0]
        return cond, lambda *_: [call.other_predictions, *subs]

    def _run_pass(
        self, transformer: TransformerHandle, args: HookArgs, run_forward: Callable[[ModelForward], Tensor]
    ) -> list[Tensor]:
        """Return the denoised image for each of `args["conds"]`, with each call of the model made by `run_forward`."""
        from comfy.patcher_extension import WrappersMP, merge_nested_dicts

        forward_count = 0

        def wrap_forward(executor: Any, *forward_args: Any, **kwargs: Any) -> Tensor:
            """Wrap `BaseModel.apply_model`. With several GPUs, each has its own thread and its own model."""
            nonlocal forward_count
            forward_count += 1
            handle = replace(transformer, model=executor.class_obj.diffusion_model)
            if handle.block_list_lengths != transformer.block_list_lengths:
                raise make_block_order_error(MODEL_NAME)
            options = kwargs.get("transformer_options") or forward_args[5]
            patch_count = len(options.get("patches_replace", {}).get("dit", {}).keys() - {UNUSED_BLOCK_KEY})
            uuids = options.get("uuids", ())
            return run_forward(ModelForward(executor, (forward_args, kwargs), handle.blocks, uuids, patch_count))

        # With any entry in the first two, a model neither replays CUDA graphs of its blocks nor caches their results.
        additions = {
            "patches": {PATCH_KEY: []},
            "patches_replace": {"dit": {UNUSED_BLOCK_KEY: lambda args, extra: extra["original_block"](args)}},
            "wrappers": {WrappersMP.APPLY_MODEL: {PATCH_KEY: [wrap_forward]}},
        }
        model_options = args["model_options"]
        transformer_options = merge_nested_dicts(model_options["transformer_options"], additions)
        if self._is_compiled is None:
            modules = args["model"].diffusion_model.modules()
            self._is_compiled = "torch_compile_kwargs" in model_options or any(map(is_compiled, modules))
        with force_eager() if self._is_compiled else nullcontext():
            model_options = model_options | {"transformer_options": transformer_options}
            images = self._denoise_latents(args | {"model_options": model_options})
        if not forward_count:
            raise make_block_order_error(MODEL_NAME)
        return images

    def _denoise_latents(self, args: HookArgs) -> list[Tensor]:
        from comfy.samplers import calc_cond_batch

        if self._batch_function is not None:
            return self._batch_function(args)
        return calc_cond_batch(args["model"], args["conds"], args["input"], args["sigma"], args["model_options"])
