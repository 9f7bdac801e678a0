"""Reference S² for a census entry: the stock loop, with hooks that add a complete sub-network pass.

It shares no code with s2fast.
"""

import copy
import inspect
from contextlib import ExitStack
from functools import partial
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves


def get_predictions(output):
    """Return the predictions in a transformer's output. Each is a tensor, or a list with one tensor per sample."""
    items = [output] if torch.is_tensor(output) else output.values() if isinstance(output, dict) else output
    return [x for x in items if torch.is_tensor(x) or (isinstance(x, list) and x and all(map(torch.is_tensor, x)))]


def get_chunk_samples(prediction, chunk_index, chunk_count):
    """Return views of the samples in one of `chunk_count` equal chunks of the batch."""
    size = len(prediction) // chunk_count
    return list(prediction[chunk_index * size : (chunk_index + 1) * size])


def make_passthrough_hook(names):
    """Return a forward hook that replaces a block's output with its arguments `names`."""

    def hook(block, args, kwargs, output):
        arguments = inspect.signature(block.forward).bind(*args, **kwargs).arguments
        return arguments[names] if isinstance(names, str) else tuple(arguments.get(name) for name in names)

    return hook


def run_pipeline(case, arguments):
    """Return all tensors of the pipeline's output as one fp32 vector."""
    torch.manual_seed(0)  # some pipelines draw from the global RNG
    output = case.pipe(**case.make_seeded_arguments(arguments))
    arrays = [x for x in tree_leaves(dict(output) if isinstance(output, dict) else output) if hasattr(x, "shape")]
    return torch.cat([torch.as_tensor(x).float().flatten() for x in arrays])


class CorrectionHooks:
    """The transformer hooks that add the S² correction to the predictions, in place."""

    def __init__(self, entry, mode, masks, s2_scale, source_branch):
        self.entry, self.mode, self.masks, self.s2_scale = entry, mode, masks, s2_scale
        self.source_branch = source_branch
        self.step_index = -1
        self.step_calls, self.pending_calls = (), []
        self.inputs = None
        self.corrections = None  # for each prediction, a tensor per sample; None until the step's cond call

    def save_inputs(self, model, args, kwargs):
        if not self.entry.is_outside_steps(kwargs):
            self.inputs = copy.deepcopy((args, kwargs))  # includes any KV cache, before the full pass changes it

    def correct_output(self, model, args, kwargs, output):
        if self.entry.is_outside_steps(kwargs):
            return
        if not self.pending_calls:
            self.begin_step()
        branches, predictions = self.pending_calls.pop(0), get_predictions(output)
        if self.source_branch in branches and self.masks[self.step_index]:
            self.corrections = self.compute_corrections(model, branches, predictions)
        if self.corrections and not self.mode.corrects_guider_output:
            self.add_corrections(branches, predictions)

    def correct_guider_output(self, forward, **predictions):
        output = forward(**predictions)
        if self.corrections:
            output["pred"] = output.pred + torch.stack(self.corrections[0])
        return output

    def begin_step(self):
        self.step_index += 1
        self.step_calls = self.mode.calls(self.step_index) if callable(self.mode.calls) else self.mode.calls
        self.pending_calls, self.corrections = list(self.step_calls), None

    def run_subnetwork(self, model, mask):
        blocks = [(block, names) for path, names in self.entry.blocks.items() for block in model.get_submodule(path)]
        args, kwargs = copy.deepcopy(self.inputs)
        with ExitStack() as hooks:
            for block, names in (blocks[index] for index in mask):
                hooks.enter_context(block.register_forward_hook(make_passthrough_hook(names), with_kwargs=True))
            return get_predictions(model.forward(*args, **kwargs))

    def compute_corrections(self, model, branches, predictions):
        """Return ω·(cond − mean(subs)) for each prediction and each conditional sample."""
        subnetwork_outputs = [self.run_subnetwork(model, mask) for mask in self.masks[self.step_index]]
        corrections, chunk_index = [], branches.index(self.source_branch)
        for batches in zip(predictions, *subnetwork_outputs, strict=True):
            samples = zip(*(get_chunk_samples(x, chunk_index, len(branches)) for x in batches), strict=True)
            corrections.append([self.s2_scale * (cond - sum(subs) / len(subs)) for cond, *subs in samples])
        return corrections

    def add_corrections(self, branches, predictions):
        is_uncond_only = self.mode.uncond_weight is not None and "u" in "".join(self.step_calls)
        for chunk_index, branch in enumerate(branches):
            if is_uncond_only and branch != "u":
                continue
            for prediction, corrections in zip(predictions, self.corrections, strict=True):
                samples = get_chunk_samples(prediction, chunk_index, len(branches))
                for sample, correction in zip(samples, corrections, strict=True):
                    # Some models also predict their text tokens, which precede the image tokens.
                    correction = correction[-len(sample) :]
                    sample[-len(correction) :] += correction / self.mode.uncond_weight if is_uncond_only else correction


def run_reference_s2(entry, case, mode, masks, s2_scale, source_branch="c"):
    """Return `run_pipeline`'s result with S². `masks` must have exactly one item for each step that the loop runs.

    With `source_branch="u"`, the correction is computed from uncond: the result of a wrong detection of cond.
    """
    hooks = CorrectionHooks(entry, mode, masks, s2_scale, source_branch)
    with ExitStack() as stack:
        if mode.corrects_guider_output:
            guider = case.pipe.guider
            forward = partial(hooks.correct_guider_output, guider.forward)
            stack.enter_context(mock.patch.object(guider, "forward", forward))
        for name, model in case.pipe.components.items():
            if "transformer" in name and model is not None:
                stack.enter_context(model.register_forward_pre_hook(hooks.save_inputs, with_kwargs=True))
                stack.enter_context(model.register_forward_hook(hooks.correct_output, with_kwargs=True))
        result = run_pipeline(case, mode.arguments)
    assert not hooks.pending_calls, f"the last step did not make the calls {hooks.pending_calls} of mode.calls"
    assert hooks.step_index + 1 == len(masks), f"the loop ran {hooks.step_index + 1} steps, not {len(masks)}"
    return result
