"""S²-Guidance for a SiT-style PyTorch model in a handwritten Euler loop, without a diffusers pipeline."""

import torch
from torch import Tensor, nn

import s2fast


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, elementwise_affine=False)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(condition)[:, None].chunk(6, -1)
        q, k, v = self.qkv(self.norm(x) * (1 + scale) + shift).unflatten(2, (3, -1, 16)).permute(2, 0, 3, 1, 4)
        x = x + gate * self.out(nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + mlp_gate * self.mlp(self.norm(x) * (1 + mlp_scale) + mlp_shift)


class SiT(nn.Module):
    """Predicts a velocity of shape (batch, tokens, channels). The label `classes` is the unconditional one."""

    def __init__(
        self, width: int = 64, depth: int = 12, tokens: int = 64, channels: int = 4, classes: int = 10
    ) -> None:
        super().__init__()
        self.embed, self.position = nn.Linear(channels, width), nn.Parameter(torch.randn(tokens, width))
        self.time, self.label = nn.Linear(1, width), nn.Embedding(classes + 1, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, channels))

    def forward(self, x: Tensor, t: Tensor, labels: Tensor) -> Tensor:
        x, condition = self.embed(x) + self.position, self.time(t[:, None]) + self.label(labels)
        for block in self.blocks:
            x = block(x, condition)
        return self.head(x)


def sample(denoiser: s2fast.Denoiser, x: Tensor, labels: Tensor, steps: int = 20) -> tuple[Tensor, s2fast.Run]:
    null_labels = torch.full_like(labels, 10)
    with denoiser.sampling(steps) as guided:
        for step in range(steps):
            t = torch.full_like(x[:, 0, 0], step / steps)
            x = x + guided(step, cond=(x, t, labels), uncond=(x, t, null_labels), cfg_scale=4.0) / steps
    return x, guided.run


if __name__ == "__main__":
    samples, run = sample(s2fast.Denoiser(SiT().eval(), "blocks"), torch.randn(2, 64, 4), torch.tensor([3, 7]))
    print(f"{tuple(samples.shape)} in {run.seconds:.2f} s, with {run.overhead:+.0%} block evaluations over CFG")
