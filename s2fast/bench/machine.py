"""Describes the hardware and the package versions with which a result was measured."""

import platform
from importlib.metadata import version

import torch

import s2fast


def describe_machine(device: torch.device) -> dict[str, str]:
    if device.type == "cuda":
        hardware = {"GPU": torch.cuda.get_device_name(device), "CUDA": str(torch.version.cuda)}
    elif device.type != "cpu":
        hardware = {"GPU": f"{device.type} on {platform.platform()}"}
    else:
        features = torch.cpu.get_capabilities()
        instruction_sets = [
            name for name in ("neon", "avx2", "avx512_f", "avx512_bf16", "amx_bf16") if features.get(name)
        ]
        hardware = {
            "CPU": f"{features['cpu_name']} ({', '.join(instruction_sets)})",
            "threads": str(torch.get_num_threads()),
        }
    packages = {"torch": str(torch.__version__), "diffusers": version("diffusers"), "s2fast": s2fast.__version__}
    return hardware | {"Python": platform.python_version()} | packages
