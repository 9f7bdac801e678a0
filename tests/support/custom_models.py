"""Custom models for the tests of `Denoiser`, and a reference sampling loop."""

import torch

from examples.own_model import SiT
from tests.support.oracle import get_step_scale
from tests.support.variants import make_noise

FIRST_LATE_TIMESTEP = 0.5


def build_model_and_inputs(cls, device="cpu"):
    """Return a seeded instance of `cls`, latents of shape (2, 6, 4), and two class labels."""
    torch.manual_seed(0)
    return (
        cls(width=32, tokens=6).eval().to(device),
        make_noise(2, 6, 4).to(device),
        torch.tensor([3, 7], device=device),
    )


@torch.no_grad()
def run_three_pass_loop(model, x, labels, masks, s2_scale=0.25):
    """Return the result of Euler sampling at λ = 4, with separate cond, uncond and sub-network passes."""
    for step, step_masks in enumerate(masks):
        t = torch.full((len(x),), step / len(masks), device=x.device)
        cond, uncond = model(x, t, labels), model(x, t, torch.full_like(labels, 10))
        velocity = uncond + 4 * (cond - uncond)
        for mask in step_masks:
            for i in mask:
                model.blocks[i].forward = lambda x, condition: x
            velocity -= get_step_scale(s2_scale, step, masks) * (model(x, t, labels) - cond) / len(step_masks)
            for i in mask:
                del model.blocks[i].forward
        x = x + velocity / len(masks)
    return x


class LongSkipSiT(SiT):
    """A SiT with U-Net-style skip connections from its first six blocks to its last six."""

    def forward(self, x, t, labels):
        x, condition, skips = self.embed(x), self.time(t[:, None]) + self.label(labels), []
        for i, block in enumerate(self.blocks):
            x = block(x if i < 6 else x + skips.pop(), condition)
            skips += [x] * (i < 6)
        return self.head(x)


class AttributeSkipSiT(SiT):
    """A hook stores block 0's output in an attribute, which is added to the last block's at late timesteps."""

    def __init__(self, width, tokens):
        super().__init__(width, tokens=tokens)
        self.blocks[0].register_forward_hook(lambda _, __, output: setattr(self, "skip", output))

    def forward(self, x, t, labels):
        x, condition, self.skip = self.embed(x), self.time(t[:, None]) + self.label(labels), 0
        for block in self.blocks:
            x = block(x, condition)
        return self.head(x + self.skip if t[0] > FIRST_LATE_TIMESTEP else x)


def add_late_hook(case, hook):
    """Hook a layer of SD3's block 2 with `hook(output, is_late)`. `is_late` is true below timestep 800."""
    timesteps = [None]
    case.model.time_text_embed.register_forward_pre_hook(lambda _, args: timesteps.__setitem__(0, float(args[0][0])))
    case.model.transformer_blocks[2].ff.register_forward_hook(lambda _, __, output: hook(output, timesteps[0] < 800))
