"""Runs experiments in a single-threaded worker process."""

from functools import cache
from statistics import mean

import diffusers
import torch

from benchmarks.quality import methods, tasks

TOY_SAMPLE_FACTOR = 4  # a toy task gets this many times --samples


@cache
@torch.no_grad()
def load_task(name, data_directory, work_directory, training_scale):
    task = (
        tasks.build_fashion_task(data_directory, work_directory, training_scale)
        if name == "fashion"
        else tasks.build_toy_task(name, work_directory, training_scale)
    )
    task.pipe.set_progress_bar_config(disable=True)
    return task


@torch.no_grad()
def run_experiment(flags, experiment, seed):
    """Return the scores of `experiment` at `seed`. All methods start from the same noise at one seed."""
    task = load_task(experiment.task, flags.data, flags.work, flags.training)
    seed += 1000 * experiment.fresh_seeds
    sample_count = flags.samples * (1 if experiment.task == "fashion" else TOY_SAMPLE_FACTOR)
    noise = torch.randn(sample_count, *task.shape, generator=torch.Generator().manual_seed(seed))
    labels, method = torch.arange(sample_count) % task.class_count, methods.METHODS[experiment.method]
    batches = zip(noise.split(task.batch_size), labels.split(task.batch_size), strict=True)
    samples, passes = zip(
        *(method(task, x, y.tolist(), experiment, seed, **experiment.options) for x, y in batches), strict=True
    )
    scores = task.score_samples(torch.cat(samples), labels) | {"passes": mean(passes)}
    if method is methods.sample_calibrated:
        scores["s2_scale"] = methods.calibrate_task(task, experiment.scale, experiment.steps).s2_scale
    return scores


def initialize_worker():
    torch.set_num_threads(1)
    diffusers.logging.set_verbosity_error()


def train_task(flags, name):
    """Train and save the models of task `name`, so that the other workers only load them."""
    load_task(name, flags.data, flags.work, flags.training)
