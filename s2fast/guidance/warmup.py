"""The runner of `s2fast.warmup`."""

from collections.abc import Hashable
from dataclasses import replace

from torch import Tensor

from s2fast.guidance.mask_pool import get_mask_pool
from s2fast.options import Options
from s2fast.runtime.local_runner import LocalRunner
from s2fast.runtime.plan import ExecutionPlan
from s2fast.runtime.state import RuntimeState
from s2fast.runtime.transformer import TransformerHandle
from s2fast.utils.call_args import CallArgs, get_control_flow_key, get_shape_key


class WarmupRunner(LocalRunner):
    """Runs the first call with each signature, and captures the graphs of all its plans.

    Later steps run no block, and get the same predictions again. With `parallel`, each rank warms up independently.
    """

    def __init__(self, state: RuntimeState, options: Options) -> None:
        super().__init__(state, is_internal_run=True, options=options)
        self.cached_predictions: dict[Hashable, list[Tensor]] = {}

    def run_plan(self, transformer: TransformerHandle, plan: ExecutionPlan, call_args: CallArgs) -> list[Tensor]:
        return self._get_predictions(transformer, plan, call_args, is_guided=bool(self.record.s2_scale))

    def run_uncond(self, transformer: TransformerHandle, call_args: CallArgs) -> Tensor:
        return self._get_predictions(transformer, ExecutionPlan(), call_args, is_guided=False)[0]

    def _get_predictions(
        self, transformer: TransformerHandle, plan: ExecutionPlan, call_args: CallArgs, is_guided: bool
    ) -> list[Tensor]:
        key = transformer.name, get_shape_key(call_args), get_control_flow_key(call_args), plan.cond_chunk, is_guided
        if key not in self.cached_predictions:
            step_masks = get_mask_pool(transformer, self.options).unique_step_masks if is_guided else ()
            first_plan, *extra_plans = (replace(plan, masks=masks) for masks in (*step_masks, ()))
            self.is_sparse_step = False
            self.cached_predictions[key] = self._run_plan(transformer, first_plan, call_args, extra_plans)
            if (sparse := self.state.sparse_attention) and sparse.has_long_attention:
                self.is_sparse_step = True  # sparse steps have other kernels and graphs
                self._run_plan(transformer, first_plan, call_args, extra_plans)
        return self.cached_predictions[key][: 1 + len(plan.masks)]
