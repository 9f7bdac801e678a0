"""Derives the seed of the mask order from a `torch.Generator`, for `s2_seed="generator"`. Nothing is drawn from it."""

import hashlib
from numbers import Integral

import torch

from s2fast.errors import OptionError


def derive_s2_seed(seed: int) -> int:
    """Return the 32-bit integer that `s2_seed="generator"` gives for a new `torch.Generator().manual_seed(seed)`."""
    if isinstance(seed, bool) or not isinstance(seed, Integral):
        raise OptionError(f"seed must be an integer, not {seed!r}.")
    return _hash_bytes((int(seed) % 2**64).to_bytes(8, "little"))  # `manual_seed` wraps a negative seed likewise


def derive_generator_s2_seed(generator: torch.Generator) -> int:
    """Return `derive_s2_seed` of the generator's seed, or a hash of its state if numbers were drawn from it.

    A generator that is reused for several calls thus gives each call another mask order, as it does other noise.
    """
    seed, state = generator.initial_seed(), generator.get_state()
    if torch.equal(state, torch.Generator(generator.device).manual_seed(seed).get_state()):
        return derive_s2_seed(seed)
    return _hash_bytes(state.numpy().tobytes())


def copy_default_generator(device: torch.device) -> torch.Generator:
    """Return a copy of the generator from which `torch.randn` draws on `device`."""
    if device.type == "cpu":
        return torch.default_generator.clone_state()
    return torch.Generator(device).set_state(torch.get_device_module(device).get_rng_state(device))


def _hash_bytes(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:4], "little")
