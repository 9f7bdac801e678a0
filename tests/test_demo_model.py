"""The committed weights have learned their classes."""

import torch

import s2fast
from s2fast.demo.model import CLASSES, WEIGHTS_DIRECTORY, call_arguments, load_pipeline
from s2fast.demo.train import compute_flow_loss

LABELS = [CLASSES.index("Trouser")] * 4 + [CLASSES.index("Sneaker")] * 4


def generate_images():
    pipe = s2fast.compile(load_pipeline())
    generator = torch.Generator().manual_seed(0)
    return pipe(**call_arguments(LABELS), guidance_scale=2.0, num_inference_steps=10, generator=generator).images


def test_trousers_are_tall_and_sneakers_are_wide():
    is_foreground = generate_images()[:, 0] > -0.6
    aspect_ratios = is_foreground.any(2).sum(1) / is_foreground.any(1).sum(1)
    assert (aspect_ratios[:4] > 1.5).all() and (aspect_ratios[4:] < 0.67).all()


@torch.no_grad()
def test_early_checkpoint_has_a_higher_loss():
    images, losses = generate_images().clamp(-1, 1).repeat(4, 1, 1, 1), []
    for checkpoint in ("final", "early"):
        torch.manual_seed(0)
        losses.append(compute_flow_loss(load_pipeline(checkpoint).transformer, images, torch.tensor(LABELS * 4)))
    assert losses[0] < 0.8 * losses[1] < 0.5


def test_weight_files_do_not_exceed_8_mb():
    assert sum(path.stat().st_size for path in WEIGHTS_DIRECTORY.glob("*.safetensors")) <= 8e6
