"""Entry points other than a diffusers pipeline: a custom sampler, ComfyUI and `diffusers serve`."""
