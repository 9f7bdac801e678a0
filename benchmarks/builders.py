"""Builds the models and the `SpeedBenchmark` instances that several benchmarks use."""

from s2fast.bench.benchmark import SpeedBenchmark
from tests.support.real_width import build_real_width_pipeline


def create_benchmark(name, device, dtype, step_count, depth=None, size=(), **options):
    return SpeedBenchmark(*build_real_width_pipeline(name, device, dtype, step_count, depth, size), **options)


def add_lora(pipe, adapter_name="default"):
    """Add a random rank-32 LoRA to the transformer's attention and feed-forward layers."""
    from peft import LoraConfig

    layers = ["to_q", "to_k", "to_v", "to_out.0", "net.0.proj", "net.2"]
    pipe.transformer.add_adapter(LoraConfig(r=32, target_modules=layers, init_lora_weights=False), adapter_name)
