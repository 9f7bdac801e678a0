"""Trains the bundled model with SD3's rectified-flow loss: `python -m s2fast.demo.train --out DIR`.

The data is Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017; Zalando SE, MIT license), in the files that
Debian's `dataset-fashion-mnist` installs.
"""

import argparse
import gzip
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from tqdm import trange

from s2fast.demo.model import CLASSES, create_transformer

DEFAULT_DATA_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")
BATCH_SIZE = 64
CONDITION_DROPOUT = 0.1
EARLY_CHECKPOINT_FRACTION = 1 / 16  # of the training steps, after which the "early" checkpoint is saved


def read_idx(path: Path, header_size: int) -> Tensor:
    return torch.from_numpy(np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_size).copy())


def read_split(data_directory: Path, split: str) -> tuple[Tensor, Tensor]:
    """Return the images of the split "train" or "t10k", as (N, 1, 28, 28) in [-1, 1], and their labels, as (N,)."""
    images = read_idx(data_directory / f"{split}-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28) / 127.5 - 1
    return images, read_idx(data_directory / f"{split}-labels-idx1-ubyte.gz", 8).long()


def compute_flow_loss(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    """Return the loss for `images` (B, 1, 28, 28) in [-1, 1] and `labels` (B,), at SD3's logit-normal noise levels."""
    batch_size = len(images)
    condition = torch.eye(len(CLASSES))[labels] * (torch.rand(batch_size, 1) >= CONDITION_DROPOUT)
    sigma = torch.randn(batch_size).sigmoid()
    noise = torch.randn_like(images)
    noisy_images = torch.lerp(images, noise, sigma.view(-1, 1, 1, 1))
    velocity = model(noisy_images, condition[:, None], condition, sigma * 1000, return_dict=False)[0]
    return nn.functional.mse_loss(velocity, noise - images)


def save_weights(model: nn.Module, path: Path) -> None:
    save_file({name: value.half().contiguous() for name, value in model.state_dict().items()}, path)


def train_model(data_directory: Path, output_directory: Path, step_count: int) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    images, labels = read_split(data_directory, "train")

    torch.manual_seed(0)
    model = create_transformer()
    for name, parameter in model.named_parameters():
        if ("norm" in name and ".linear." in name) or name.startswith("proj_out"):
            nn.init.zeros_(parameter)  # adaLN-Zero: every block starts as the identity
    ema_model = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.995))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.99), weight_decay=0.01, fused=True)
    lr_scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda i: min((i + 1) / 200, 1, 2 * (1 - i / step_count))
    )

    for step in (progress_bar := trange(1, step_count + 1, mininterval=5)):
        indices = torch.randint(len(images), (BATCH_SIZE,))
        loss = compute_flow_loss(model, images[indices], labels[indices])
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        lr_scheduler.step()
        ema_model.update_parameters(model)
        progress_bar.set_postfix(loss=loss.item(), refresh=False)
        if step == round(step_count * EARLY_CHECKPOINT_FRACTION):
            save_weights(model, output_directory / "early.safetensors")
    save_weights(ema_model.module, output_directory / "final.safetensors")


def run_script(
    train_model: Callable[[Path, Path, int], None], description: str | None, default_step_count: int
) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--data", type=Path, default=DEFAULT_DATA_DIRECTORY)
    parser.add_argument("--steps", type=int, default=default_step_count)
    flags = parser.parse_args()
    train_model(flags.data, flags.out, flags.steps)


if __name__ == "__main__":
    run_script(train_model, __doc__, default_step_count=8000)
