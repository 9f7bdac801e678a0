"""Modular pipelines with small seeded weights, and a reference guider for them."""

from pkgutil import resolve_name

import diffusers

from tests.support.tiny import PipelineCase, make_case

# By name, because diffusers 0.37 has no modular SD3.
BLOCKS = {
    "sd3": "stable_diffusion_3.modular_blocks_stable_diffusion_3:StableDiffusion3AutoCoreDenoiseStep",
    "wan2.1": "wan.modular_blocks_wan:WanCoreDenoiseStep",
    "wan2.2": "wan.modular_blocks_wan22:Wan22CoreDenoiseStep",
}
CFG = diffusers.ClassifierFreeGuidance


class ModularCase(PipelineCase):
    def __call__(self, **overrides):
        return self.pipe(**self.make_seeded_arguments(overrides), output="latents")


def make_modular_cases(name, device="cpu", guider=CFG, steps=4, **config):
    """Return a `ModularCase`, and the `PipelineCase` of the standard pipeline whose components it shares."""
    standard = make_case(
        name, device, steps=steps, **({} if name == "sd3" else {"in_channels": 16, "out_channels": 16}), **config
    )
    blocks = resolve_name(f"diffusers.modular_pipelines.{BLOCKS[name]}")()
    pipe, arguments = blocks.init_pipeline(), dict(standard.arguments)
    components = {key: x for key, x in standard.pipe.components.items() if x is not None}
    scales = {"guider": arguments.pop("guidance_scale"), "guider_2": arguments.pop("guidance_scale_2", None)}
    pipe.update_components(**components, **{key: guider(x) for key, x in scales.items() if x})
    if name == "wan2.2":
        pipe.update_components(boundary_ratio=0.8)
    del arguments["output_type"]
    pipe.set_progress_bar_config(disable=True)
    return ModularCase(pipe, arguments), standard


def make_reference_guider(base, masks):
    """Return a guider like `base` that adds the S² correction for `masks`, at ω = 0.25, from a complete third pass."""

    class ReferenceGuider(type(base)):
        def prepare_models(self, denoiser):
            super().prepare_models(denoiser)
            if self._count_prepared == 1:
                self.hook = denoiser.register_forward_hook(self.run_subnetwork, with_kwargs=True)

        def run_subnetwork(self, model, args, kwargs, output):
            self.hook.remove()
            self.correction = 0
            for mask in masks[self._step]:
                self.correction = 0.25 * (output[0] - model(*args, **kwargs, skip_layers=mask)[0])

        def __call__(self, data):
            output = super().__call__(data)
            output["pred"] = output.pred + self.correction
            return output

    return ReferenceGuider.from_config(base.config)
