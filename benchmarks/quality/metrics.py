"""Distances between generated samples and the true distribution."""

import math

import torch


def compute_frechet_distance(a, b):
    """Return the distance between Gaussians fitted to the (N, D) features `a` and `b` (Heusel et al., 2017)."""
    a, b = a.double(), b.double()
    covariance_a, covariance_b = a.T.cov(), b.T.cov()
    sqrt_trace = torch.linalg.eigvals(covariance_a @ covariance_b).real.clamp(min=0).sqrt().sum()
    return float((a.mean(0) - b.mean(0)).square().sum() + covariance_a.trace() + covariance_b.trace() - 2 * sqrt_trace)


def compute_precision_and_recall(samples, real, k=3):
    """Return the fraction of each set within a k-nearest-neighbor ball of the other (Kynkäänniemi et al., 2019)."""

    def compute_coverage(points, support):
        radii = torch.cdist(support, support).kthvalue(k + 1).values
        return float((torch.cdist(points, support) <= radii).any(1).float().mean())

    return {"precision": compute_coverage(samples, real), "recall": compute_coverage(real, samples)}


def compute_sliced_wasserstein(points):
    """Return W₂ between the (N, 1 or 2) `points` and the standard normal: exact in one dimension, sliced in two."""
    angles = torch.arange(32) * math.pi / 32
    directions = torch.ones(1, 1) if points.shape[1] == 1 else torch.stack([angles.cos(), angles.sin()])
    quantiles = torch.special.ndtri((torch.arange(len(points)) + 0.5) / len(points))
    return float(((points @ directions).sort(0).values - quantiles[:, None]).square().mean().sqrt())


def compare_with_mode(points, mode):
    """Return the scores of `points` against a unit Gaussian at `mode`. A positive shift points away from the origin."""
    offsets = points - mode
    shift = offsets.mean(0) @ mode / mode.norm()
    return {
        "distance": compute_sliced_wasserstein(offsets),
        "shift": float(shift),
        "width": float(offsets.std(0).mean()),
    }
