"""The caches that persist from one pipeline call to the next."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch.distributed as dist

from s2fast.blocks.types import SelfCheckResults
from s2fast.description import Description
from s2fast.engines.engine_cache import EngineCache
from s2fast.errors import BackendError
from s2fast.layers.attention import require_attention_kernel
from s2fast.layers.sparse_attention import SparseAttention
from s2fast.options import ENGINE_BACKENDS, Options
from s2fast.runtime.cuda_graphs import capture
from s2fast.runtime.cuda_graphs.cache import CUDAGraphCache
from s2fast.runtime.cuda_graphs.policy import CaptureBudget
from s2fast.runtime.discovery.plan_validation import PlanValidator
from s2fast.runtime.discovery.spec_cache import TransformerSpecCache
from s2fast.runtime.quantization import QuantizationManager


@dataclass
class StateFindings:
    """What `StateMonitor` has found about one model's custom code.

    Attributes:
        active_hooks: The keys of the hooks that are not passive.
        written_names: The names of the variables that passes write. They are not settings.
        unresumable_plan_keys: The plan keys of the code that stores activations in variables, or draws random numbers.
        validated_step_counts: The number of steps that were tested, by code keys, settings and schedule length.
    """

    active_hooks: set[Hashable] = field(default_factory=set)
    written_names: set[str] = field(default_factory=set)
    unresumable_plan_keys: set[Hashable] = field(default_factory=set)
    validated_step_counts: dict[Hashable, int] = field(default_factory=dict)


class RuntimeState:
    """The caches of one compiled pipeline, guider or `Denoiser`. It holds no strong reference to a model.

    The constructor raises `BackendError` for an option that the machine does not support.
    """

    def __init__(self, options: Options, description: Description | None = None, is_custom_model: bool = False) -> None:
        self.options = options
        self.spec_cache = TransformerSpecCache(description or Description(), is_custom_model)
        self.plan_validator = PlanValidator()
        self.state_findings = defaultdict[str, StateFindings](StateFindings)  # by model name
        self.graphs = CUDAGraphCache()
        self.capture_budget = CaptureBudget()
        self.self_check_results: SelfCheckResults = {}
        self.engines = EngineCache(options.backend) if options.backend in ENGINE_BACKENDS else None
        self.quantization = QuantizationManager(options)
        self.sparse_attention = SparseAttention.from_options(options)
        if options.cuda_graphs is True and not capture.is_available():
            raise BackendError("cuda_graphs=True needs a CUDA device, and PyTorch finds none. Use cuda_graphs='auto'.")
        require_attention_kernel(options.attention)
        if options.parallel:
            require_process_group()

    def clear_pass_results(self) -> None:
        """Discard all that was derived from passes of the models."""
        self.spec_cache.specs.clear()
        self.plan_validator = PlanValidator()
        self.state_findings.clear()
        self.graphs.clear()

    def __reduce__(self) -> tuple[type["RuntimeState"], tuple[Options, Description, bool]]:
        """A copy starts empty, because a deep copy of the pipeline has other weights than the graphs read."""
        return RuntimeState, (self.options, self.spec_cache.description, self.spec_cache.is_custom_model)


def require_process_group() -> None:
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        raise BackendError(
            "parallel='branches' needs a process group with two ranks or more. Start with torchrun, and call "
            "torch.distributed.init_process_group() before s2fast.compile."
        )
