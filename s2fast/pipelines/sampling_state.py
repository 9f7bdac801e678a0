"""Keeps apart the state that two unfinished calls store on one pipeline, scheduler or guider, such as the step index.

Calls overlap if one is a suspended generator, or waits for a worker thread. The earlier call's state stays on the
objects, and the later call replaces it only while it runs.
"""

from collections.abc import Iterable
from typing import Any

from s2fast.pipelines.components import Pipeline, find_guider_names, find_schedulers
from s2fast.utils.call_args import map_leaves
from s2fast.utils.patching import get_unpatched_value


class StateSnapshot:
    """The attributes of a scheduler or a guider, or those behind a pipeline's properties, as `guidance_scale` is."""

    def __init__(self, target: object, is_pipeline: bool) -> None:
        self.target, self._is_pipeline = target, is_pipeline
        self._attributes = map_leaves(lambda leaf: leaf, self._get_attributes())  # multistep solvers mutate lists

    def restore_attributes(self) -> None:
        for name in self._get_attributes().keys() - self._attributes.keys():
            del vars(self.target)[name]
        vars(self.target).update(self._attributes)

    def retake_snapshot(self) -> "StateSnapshot":
        return StateSnapshot(self.target, self._is_pipeline)

    def _get_attributes(self) -> dict[str, Any]:
        attributes = {name: value for name, value in vars(self.target).copy().items() if not callable(value)}
        if not self._is_pipeline:
            return attributes
        cls = type(self.target)
        return {
            name: value
            for name, value in attributes.items()
            if name.startswith("_") and isinstance(getattr(cls, name[1:], None), property)
        }


class SamplingStateSwap:
    """The snapshots of one call, by the id of their target."""

    def __init__(self) -> None:
        self.saved_snapshots: dict[int, StateSnapshot] = {}  # while another call's state is on the object
        self._displaced_snapshots: dict[int, StateSnapshot] = {}  # of other calls, while this one runs

    def swap_in(self, pipe: Pipeline, other_calls: Iterable[tuple[Pipeline, "SamplingStateSwap"]]) -> None:
        """Save the state that `other_calls` have on the objects of `pipe`, and restore this call's."""
        for other_pipe, other in other_calls:
            for key in _find_targets(other_pipe).keys() - other.saved_snapshots.keys():
                if (target := _find_targets(pipe).get(key)) is not None:
                    self._displaced_snapshots[key] = StateSnapshot(target, is_pipeline=target is pipe)
        while self.saved_snapshots:
            self.saved_snapshots.popitem()[1].restore_attributes()

    def swap_out(self) -> None:
        while self._displaced_snapshots:
            key, snapshot = self._displaced_snapshots.popitem()
            self.saved_snapshots[key] = snapshot.retake_snapshot()
            snapshot.restore_attributes()


def _find_targets(pipe: Pipeline) -> dict[int, object]:
    guiders = (get_unpatched_value(pipe, name) for name in find_guider_names(pipe))
    return {id(x): x for x in (pipe, *find_schedulers(pipe), *(getattr(x, "base", x) for x in guiders))}
