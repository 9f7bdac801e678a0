"""The bundled model, with each step split across the ranks: torchrun --nproc-per-node 2 examples/branches.py."""

import os

import torch
import torch.distributed as dist

import s2fast
from s2fast.demo.model import call_arguments, load_pipeline

device = torch.device("cpu")
if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl", device_id=device)
else:
    dist.init_process_group("gloo")

pipe = s2fast.compile(load_pipeline().to(device), parallel="branches")
pixels = pipe(**call_arguments([0, 8], device), guidance_scale=1.5, generator=torch.Generator().manual_seed(0)).images
print(f"Rank {dist.get_rank()} has pixels that sum to {pixels.sum():.3f}.", flush=True)
dist.destroy_process_group()
