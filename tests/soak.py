"""Applies random sequences of user operations, and checks each result against the reference loop."""

import argparse
import copy
import gc
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
import torch
from tqdm import trange

import s2fast
from tests.support import cuda_simulator
from tests.support.oracle import assert_matches_reference, compute_max_relative_error, run_stock_loop
from tests.support.tiny import PipelineCase, add_lora, make_case


class User:
    """A simulated user of one pipeline. Each public method is one operation."""

    def __init__(self, name, device, rng):
        self.rng, self.adapters, self.loaded_adapter_count = rng, [], 0
        self.case = make_case(name, device, steps=2)
        self.compile_pipeline()

    def compile_pipeline(self):
        choose = self.rng.choice
        self.case.compile(
            backend=choose(["auto", "auto", "stock"]),
            cuda_graphs=choose(["auto", True, False]) if self._can_capture_graphs() else False,
            pool=choose([32, [(2, 7), (3,)]]),
            masks_per_step=choose([1, 1, 2]),
            s2_scale=choose([0.25, 1.0]),
        )

    def restore_pipeline(self):
        s2fast.restore(self.case.pipe)
        assert torch.equal(self.case(), run_stock_loop(self.case, [()] * 3, expect_guidance=False))
        self.compile_pipeline()

    def change_size(self):
        choose = self.rng.choice
        self.case.arguments |= {
            "height": choose([32, 64]),
            "width": choose([48, 80]),
            "num_inference_steps": choose([1, 3]),
        }

    def load_lora(self):
        if len(self.adapters) == 2:
            self.case.model.unload_lora()
            self.adapters.clear()
        self.loaded_adapter_count += 1
        self.adapters.append("x" * (self.loaded_adapter_count % 7 + 1))
        add_lora(self.case, self.adapters[-1])

    def scale_lora(self):
        if self.adapters:
            self.case.model.set_adapters(self.adapters, [self.rng.random() for _ in self.adapters])

    def toggle_lora(self):
        if self.adapters:
            self.rng.choice([self.case.model.disable_lora, self.case.model.enable_lora])()

    def edit_weights(self):
        layer = self.rng.choice([x for x in self.case.model.modules() if type(x) is torch.nn.Linear])
        if self.rng.random() < 0.5:
            layer.weight.data.neg_()
        else:
            layer.weight = torch.nn.Parameter(-layer.weight.data)

    def interrupt_call(self):
        def stop_call(pipe, *_):
            if self.rng.random() < 0.5:
                raise KeyboardInterrupt
            pipe._interrupt = True
            return {}

        with suppress(KeyboardInterrupt):
            self.case(callback_on_step_end=stop_call)

    def run_warmup(self):
        self.case.compile(pool=[(2, 7), (3,)])
        s2fast.warmup(self.case.pipe, **self.case.arguments)

    def call_from_threads(self):
        cases = [self.case, self.case, PipelineCase(copy.copy(self.case.pipe), self.case.arguments)]

        def call_case(i):
            return cases[i](s2_seed=i, s2_scale=0.3 * (i + 1)), cases[i].run

        with ThreadPoolExecutor(3) as executor:
            for result, run in list(executor.map(call_case, range(3))):
                assert compute_max_relative_error(result, run_stock_loop(self.case, run.masks, run.s2_scale)) < 1e-5

    def _can_capture_graphs(self):
        return self.case.model.device.type == s2fast.runtime.cuda_graphs.capture.DEVICE_TYPE


OPERATIONS = [name for name in vars(User) if not name.startswith("_")]


def run_soak(operation_count, seed, device):
    """Apply `operation_count` random operations to four pipelines, and return how often each operation ran."""
    rng, operation_counts = random.Random(seed), Counter()
    users = [User(name, device, rng) for name in ("sd3.5", "wan2.1", "flux", "qwen")]
    for _ in trange(operation_count, leave=False):
        user, operation = rng.choice(users), rng.choice(OPERATIONS)
        getattr(user, operation)()
        assert_matches_reference(user.case, run_stock_loop, s2_seed=rng.randrange(100))
        operation_counts[operation] += 1
    return operation_counts


def measure_memory_over_shapes(shape_count, device):
    """Return, after each new input shape, the bytes of all live tensors, and those of the process or the GPU."""
    case, measurements = make_case("sd3", device, depth=3, steps=1).compile(cuda_graphs=True), []
    sizes = [(16 * (1 + i % 10), 16 * (1 + i // 10)) for i in range(shape_count)]
    random.Random(0).shuffle(sizes)
    for height, width in sizes:
        case(height=height, width=width)
        assert case.run.cuda_graphs
        storages = (x.untyped_storage() for x in gc.get_objects() if type(x) is torch.Tensor and not x.is_meta)
        tensor_bytes = sum({x.data_ptr(): x.nbytes() for x in storages}.values())
        measurements.append(
            (tensor_bytes, torch.cuda.memory_reserved() if device == "cuda" else psutil.Process().memory_info().rss)
        )
    return measurements


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operations", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    flags, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.allow_tf32 = False
    if device == "cpu":
        cuda_simulator.install_simulator(pytest.MonkeyPatch())
    memory = measure_memory_over_shapes(100, device)
    for index, label in enumerate(("tensors", "process" if device == "cpu" else "reserved")):
        first_peak, second_peak = (max(x[index] for x in half) / 2**20 for half in (memory[:50], memory[50:]))
        print(f"Peak MiB, {label}: {first_peak:.1f} over the first 50 shapes, {second_peak:.1f} over the next 50")
        assert second_peak < 1.1 * first_peak
    print(f"No wrong result after: {dict(run_soak(flags.operations, flags.seed, device))}")


if __name__ == "__main__":
    main()
