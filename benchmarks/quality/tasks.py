"""The sampling tasks and their scoring: the paper's Gaussian mixtures, and Fashion-MNIST."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import mean

import torch
from diffusers import FlowMatchEulerDiscreteScheduler, SD3Transformer2DModel
from safetensors.torch import load_file, save_file
from torch import nn

from benchmarks.quality.metrics import compare_with_mode, compute_frechet_distance, compute_precision_and_recall
from s2fast.demo.assemble import assemble_pipeline
from s2fast.demo.model import load_pipeline
from s2fast.demo.train import compute_flow_loss, read_split

TOY_SCALE = 4.0  # the models are trained on the data divided by this
MODES = {"toy-1d": [[-4.0], [4.0]], "toy-2d": [[-4.0, -4.0], [-4.0, 4.0], [4.0, -4.0], [4.0, 4.0]]}


@dataclass(frozen=True)
class Task:
    """A pipeline that is conditioned on a class like the bundled model. `early_model` is Autoguidance's weak model."""

    pipe: object
    early_model: nn.Module
    class_count: int
    shape: tuple
    batch_size: int
    score_samples: Callable
    modes: torch.Tensor | None = None


def load_or_train(model, path, train_model):
    """Return `model` with the weights at `path`. If that file is missing, run `train_model()` and save them first."""
    if not path.exists():
        with torch.enable_grad():
            train_model()
        save_file(model.state_dict(), path)
    model.load_state_dict(load_file(path))
    return model.eval()


def fit_model(model, step_count, compute_loss, learning_rate):
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, learning_rate, total_steps=step_count)
    for _ in range(step_count):
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()
        schedule.step()


def build_toy_task(name, work_directory, training_scale):
    """Return a Gaussian mixture task. Each class is a mode with unit variance, and each point is a one-pixel image."""
    modes = torch.tensor(MODES[name])
    size = {"sample_size": 1, "patch_size": 1, "pos_embed_max_size": 1, "num_layers": 10}
    width = {"num_attention_heads": 1, "attention_head_dim": 16, "caption_projection_dim": 16}
    channels = dict.fromkeys(("in_channels", "out_channels"), modes.shape[1])
    torch.manual_seed(0)
    final_model = SD3Transformer2DModel(**size, **width, **channels, joint_attention_dim=10, pooled_projection_dim=10)
    early_model = copy.deepcopy(final_model)

    def compute_loss(model):
        labels = torch.randint(len(modes), (256,))
        points = (modes[labels] + torch.randn_like(modes[labels])) / TOY_SCALE
        return compute_flow_loss(model, points[..., None, None], labels)

    def score_samples(samples, labels):
        points = samples.flatten(1) * TOY_SCALE
        class_scores = [compare_with_mode(points[labels == i], mode) for i, mode in enumerate(modes)]
        return {name: mean(scores[name] for scores in class_scores) for name in class_scores[0]}

    for model, label, step_count in ((final_model, "final", 800), (early_model, "early", 50)):
        train_model = partial(
            fit_model, model, max(5, int(step_count * training_scale)), partial(compute_loss, model), 3e-3
        )
        load_or_train(model, work_directory / f"{name}-{label}-{training_scale}.safetensors", train_model)
    pipe = assemble_pipeline(
        "StableDiffusion3Pipeline", transformer=final_model, scheduler=FlowMatchEulerDiscreteScheduler()
    )
    return Task(pipe, early_model, len(modes), (modes.shape[1], 1, 1), 1000, score_samples, modes / TOY_SCALE)


def build_fashion_task(data_directory, work_directory, training_scale):
    def build_stage(in_channels, out_channels):
        return nn.Conv2d(in_channels, out_channels, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()

    def train_model():
        images, labels = read_split(data_directory, "train")

        def compute_loss():
            indices = torch.randint(len(images), (128,))
            return nn.functional.cross_entropy(classifier(images[indices]), labels[indices])

        fit_model(classifier, max(5, int(1200 * training_scale)), compute_loss, 3e-3)

    torch.manual_seed(0)
    features = nn.Sequential(*build_stage(1, 16), *build_stage(16, 32), nn.Flatten(), nn.Linear(32 * 49, 64))
    classifier = nn.Sequential(features, nn.ReLU(), nn.Linear(64, 10))
    load_or_train(classifier, work_directory / f"classifier-{training_scale}.safetensors", train_model)
    real_features = torch.cat([features(batch) for batch in read_split(data_directory, "t10k")[0].split(500)])

    def score_samples(samples, labels):
        sample_features = features(samples.clamp(-1, 1))
        accuracy = float((classifier[1:](sample_features).argmax(1) == labels).float().mean())
        distance = compute_frechet_distance(sample_features, real_features)
        scores = {"distance": distance, "accuracy": accuracy}
        return scores | compute_precision_and_recall(sample_features, real_features[:2000])

    return Task(load_pipeline(), load_pipeline("early").transformer, 10, (1, 28, 28), 50, score_samples)
