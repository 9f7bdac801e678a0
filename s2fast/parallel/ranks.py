"""All communication between the `torch.distributed` ranks that compute one sample together."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from s2fast.errors import BackendError, OptionError
from s2fast.ops.self_check import FINGERPRINT_TOLERANCE, outputs_match

# The key under which a rank that has raised gives its error to `check_ranks_match`.
FAILURE_KEY = "failure"
MAX_SHOWN_VALUE_LENGTH = 80  # characters, in an error message
# A message's header has HEADER_LENGTH int64 values, and gives a dtype as its index in MESSAGE_DTYPES.
HEADER_LENGTH = 64
MESSAGE_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)

type BlockOutput = Tensor | tuple[Tensor, ...]
type RankList = tuple[int, ...]


def get_timeout() -> timedelta:
    text = os.environ.get("S2FAST_TIMEOUT", "300")
    if not text.isdecimal() or not int(text):
        raise OptionError(f"S2FAST_TIMEOUT must be a whole number of seconds, 1 or more, not {text!r}.")
    return timedelta(seconds=int(text))


@contextmanager
def translate_distributed_errors() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise BackendError(
            f"Another rank has died, or has not answered within S2FAST_TIMEOUT ({get_timeout()}): {error}"
        ) from error


def gather_from_ranks[T](value: T) -> list[T]:
    """Return the `value` of every rank, in rank order."""
    values: list[Any] = [None] * dist.get_world_size()
    with translate_distributed_errors():
        dist.all_gather_object(values, value, _get_control_group(dist.group.WORLD))
    return values


def check_ranks_match(values: Mapping[str, object], flag: bool = False) -> bool:
    """Raise `BackendError` on every rank unless all have the same `values`, whose keys appear in the message.

    A tensor must be small, and need only match within `FINGERPRINT_TOLERANCE`. `flag` may differ, and the result is
    whether it is true on any rank.
    """
    values_by_rank, flags = zip(*gather_from_ranks((dict(values), flag)), strict=True)
    for rank, rank_values in enumerate(values_by_rank):
        if FAILURE_KEY in rank_values:
            raise BackendError(f"Rank {rank} has failed: {rank_values[FAILURE_KEY]}")
    for rank, rank_values in enumerate(values_by_rank):
        for name, expected in values_by_rank[0].items():
            if not _is_same_value(actual := rank_values.get(name), expected):
                is_shown = not isinstance(expected, Tensor) and len(repr(expected)) <= MAX_SHOWN_VALUE_LENGTH
                details = f" ({expected!r} and {actual!r})" if is_shown else ""
                raise BackendError(
                    f"Ranks 0 and {rank} disagree on {name}{details}. Give every rank the same model, settings, "
                    "arguments and generator seed."
                )
    return any(flags)


def compute_fingerprint(tree: object) -> Tensor:
    """Return a row of 9 values for each tensor in `tree`: its log norm, and 8 partial sums divided by the norm."""
    rows = []
    for leaf in tree_leaves(tree):
        if isinstance(leaf, Tensor):
            flat = leaf.flatten().float()
            norm = flat.norm() + 1e-30
            rows.append(torch.stack([norm.log(), *(part.sum() / norm for part in flat.tensor_split(8))]).cpu())
    return torch.stack(rows)


def compute_model_fingerprint(model: nn.Module) -> dict[str, object]:
    """Return values for `check_ranks_match`: the LoRA settings, and the first 16 elements of each parameter."""
    parameters = [x for x in model.parameters() if type(x) is nn.Parameter and not x.is_meta]
    samples = [x.flatten()[:16].float().to(parameters[0].device) for x in parameters]
    lora_settings = {
        repr([module.scaling, module.active_adapters, module.disable_adapters])
        for module in model.modules()
        if hasattr(module, "lora_A")
    }
    weight_bytes = torch.cat(samples).cpu().numpy().tobytes() if samples else None
    return {"the LoRAs": sorted(lora_settings), "the weights": weight_bytes}


class BranchProcessGroup:
    """The ranks that divide a step's passes. With context parallelism, each slice of the tokens has such a group.

    Attributes:
        global_ranks: The members' ranks in the default group. All other ranks here are indices into it.
        pending_sends: The unfinished sends, each with the tensor that it must keep alive.
    """

    def __init__(self, model: nn.Module) -> None:
        config = getattr(getattr(model, "_parallel_config", None), "context_parallel_config", None)
        context_ranks = [dist.get_rank()]  # the ranks that divide the tokens with this one
        if config is not None:
            context_ranks = dist.get_process_group_ranks(config._flattened_mesh.get_group())
        rank_lists = tuple(zip(*sorted(set(gather_from_ranks(tuple(context_ranks)))), strict=True))
        if len(rank_lists[0]) < 2:
            raise BackendError(
                f"Context parallelism takes all the ranks ({len(context_ranks)}), and leaves none for "
                "parallel='branches'. Give it a mesh that has one more dimension."
            )
        with translate_distributed_errors():
            self.global_ranks, self.process_group = _get_subgroup(dist.group.WORLD, rank_lists)
        self.rank, self.size = self.global_ranks.index(dist.get_rank()), len(self.global_ranks)
        self.pending_sends: list[tuple[Any, Tensor]] = []

    def send_output(self, output: BlockOutput, rank: int) -> None:
        """Start to send `output`. `broadcast_tensor` waits for the completion."""
        tensors = [x.contiguous() for x in tree_leaves(output)]
        header = [int(isinstance(output, Tensor)), len(tensors)]
        for x in tensors:
            header += [MESSAGE_DTYPES.index(x.dtype), x.ndim, *x.shape]
        header += [0] * (HEADER_LENGTH - len(header))
        with translate_distributed_errors():
            for x in (torch.tensor(header, device=tensors[0].device), *tensors):
                self.pending_sends.append((dist.isend(x, self.global_ranks[rank], self.process_group), x))

    def receive_output(self, rank: int, device: torch.device) -> BlockOutput:
        def receive_tensor(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
            with translate_distributed_errors():
                dist.recv(
                    x := torch.empty(shape, dtype=dtype, device=device), self.global_ranks[rank], self.process_group
                )
            return x

        is_tensor, tensor_count, *header = receive_tensor([HEADER_LENGTH], torch.int64).tolist()
        tensors = []
        for _ in range(tensor_count):
            dtype_index, ndim, *header = header
            tensors.append(receive_tensor(header[:ndim], MESSAGE_DTYPES[dtype_index]))
            header = header[ndim:]
        return tensors[0] if is_tensor else tuple(tensors)

    def broadcast_tensor(self, x: Tensor, source_rank: int) -> Tensor:
        """Return the `x` of `source_rank`. On other ranks, `x` is the buffer that receives it."""
        with translate_distributed_errors():
            while self.pending_sends:
                self.pending_sends.pop()[0].wait()
            dist.broadcast(x := x.contiguous(), self.global_ranks[source_rank], self.process_group)
        return x


@cache
def _get_control_group(world: object) -> Any:
    """Return a gloo group of all ranks, since gloo reports a lost rank as an exception. `world` is the cache key."""
    return dist.new_group(backend="gloo", timeout=get_timeout())


@cache
def _get_subgroup(world: object, rank_lists: tuple[RankList, ...]) -> tuple[RankList, Any]:
    """Create a process group for each of `rank_lists`, and return the list and the group that contain this rank."""
    group, _ = dist.new_subgroups_by_enumeration([list(ranks) for ranks in rank_lists], timeout=get_timeout())
    return next(ranks for ranks in rank_lists if dist.get_rank() in ranks), group


def _is_same_value(actual: object, expected: object) -> bool:
    if isinstance(actual, Tensor) and isinstance(expected, Tensor):
        return outputs_match(actual, expected, FINGERPRINT_TOLERANCE)
    return type(actual) is type(expected) and actual == expected
