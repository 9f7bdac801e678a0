"""The models, call arguments and modes that the census entries share."""

from inspect import signature

import diffusers
import torch

from s2fast.demo.assemble import assemble_pipeline
from tests.census.entry import Entry, Mode
from tests.support.tiny import ROPE, PipelineCase
from tests.support.variants import IMAGE_VAE, build_component, make_image, make_noise

HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
ROPE_HEADS = HEADS | {"axes_dims_rope": ROPE}
VIDEO_CONFIG = HEADS | {"num_layers": 6}
DEFAULT_ARGUMENTS = {"height": 32, "width": 48, "num_inference_steps": 4, "output_type": "latent"}
MASK = "prompt_attention_mask"
# Values of `Entry.blocks`: the arguments that a dropped block returns.
IMAGE, IMAGE_TEXT = "hidden_states", ("hidden_states", "encoder_hidden_states")
TEXT_IMAGE = IMAGE_TEXT[::-1]
# Values of `Mode.calls`: cond and uncond in two transformer calls, or in one batch.
SEQUENTIAL, BATCHED = ("c", "u"), ("uc",)


def build_model(class_name, config):
    """Return a seeded diffusers model. Zero-initialized parameters get noise, or their blocks would have no effect."""
    model = build_component(class_name, config)
    for seed, parameter in enumerate(model.parameters()):
        if not parameter.any():
            parameter.data = 0.1 * make_noise(*parameter.shape, seed=seed)
    return model


def build_image_vae(channels=4):
    return build_component("AutoencoderKL", IMAGE_VAE | {"latent_channels": channels, "layers_per_block": 1})


def assemble_case(name, components, arguments):
    """Return a case of the pipeline class `name`, with `arguments` on top of `DEFAULT_ARGUMENTS`."""
    return PipelineCase(assemble_pipeline(name, **components), DEFAULT_ARGUMENTS | arguments)


def build_case(name, transformer, arguments, scheduler=None, **components):
    """Like `assemble_case`, with flow-matching Euler as the default scheduler."""
    scheduler = scheduler or diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    return assemble_case(name, {"transformer": transformer, "scheduler": scheduler, **components}, arguments)


def build_flow_case(name, components, optional_arguments, arguments):
    """Return a flow-matching case with all `arguments`, and the `optional_arguments` that its pipeline accepts."""
    case = build_case(name, arguments=optional_arguments, **components)
    case.pipe.set_progress_bar_config(disable=True)
    parameters = signature(case.pipe.__call__).parameters
    return PipelineCase(case.pipe, {key: x for key, x in case.arguments.items() if key in parameters} | arguments)


def replace_vae_with_pooling(case, factor, channels):
    """Encode images by average pooling, so that a pipeline that resizes them to a megapixel still has few tokens."""

    def encode_image(image, generator):
        pooled = torch.nn.functional.avg_pool2d(image.flatten(1, -3), factor)
        latents = torch.einsum("bchw,dc->bdhw", pooled, make_noise(channels, pooled.shape[1]).to(pooled))
        return latents.unsqueeze(2) if image.ndim == 5 else latents

    case.pipe.vae_scale_factor, case.pipe.latent_channels, case.pipe._encode_vae_image = factor, channels, encode_image
    return case


def stub_image_encoder(case):
    """Make `encode_image` return noise. Most pipelines reject an image that comes with its embeddings."""
    case.pipe.encode_image = lambda *args, **kwargs: make_noise(1, 3, 6)
    return case


def make_embeddings(*shape, name="prompt_embeds"):
    """Return the call arguments `name` and `negative_<name>`, as noise of `shape`."""
    return {name: make_noise(*shape, seed=1), f"negative_{name}": make_noise(*shape, seed=2)}


def make_text_arguments(mask=None, batch=1, shape=(5, 12), name="prompt_embeds", prefixes=("", "negative_")):
    """Return embeddings as call arguments. The masks named `mask` pad one prompt token and two negative tokens."""
    arguments = {prefix + name: make_noise(batch, *shape, seed=len(prefix + name)) for prefix in prefixes}
    for padding, prefix in enumerate(prefixes if mask else (), 1):
        arguments[prefix + mask] = (torch.arange(shape[-2]) < shape[-2] - padding).long().repeat(batch, 1)
    return arguments


def make_padding_masks(batch, token_count, name=MASK):
    """Return (batch, token_count) masks that pad one prompt token and two negative tokens."""
    lengths = {name: token_count - 1, f"negative_{name}": token_count - 2}
    return {key: (torch.arange(token_count) < length).long().repeat(batch, 1) for key, length in lengths.items()}


def make_ragged_masks(name, batch=1):
    """Return (batch, 5) masks for the prompts and the negative prompts, with a different length for each sample."""
    indices = torch.arange(batch)[:, None]
    return {name: (torch.arange(5) < 4 - indices).long(), f"negative_{name}": (torch.arange(5) < 2 + indices).long()}


def make_mask_image():
    return make_image(1).convert("L")


def make_video(frame_count):
    return [make_image(index) for index in range(frame_count)]


def make_img2img_arguments(**arguments):
    """Return the arguments of an img2img call that runs four of six steps."""
    return {"image": make_image(), "strength": 0.65, "num_inference_steps": 6} | arguments


def make_inpaint_arguments(**arguments):
    return make_img2img_arguments(mask_image=make_mask_image(), **arguments)


def make_cfg_modes(uncond_weight, calls=SEQUENTIAL, **cfg_off_arguments):
    """Return the modes of a pipeline that has CFG on by default. `cfg_off_arguments` disable it."""
    return {"CFG on": Mode({}, calls, uncond_weight), "CFG off": Mode(cfg_off_arguments or {"guidance_scale": 1.0})}


def make_default_cfg_modes(default_scale, *calls):
    """Return the modes of a pipeline with standard CFG whose `guidance_scale` defaults to `default_scale`."""
    return make_cfg_modes(1 - default_scale, calls)


def make_entries(build, blocks, pipelines):
    """Return entries by name. `pipelines` maps each name to its modes and a function that returns `build`'s kwargs."""
    return {
        name: Entry(lambda name=name, get_kwargs=get_kwargs: build(name, **get_kwargs()), blocks, modes)
        for name, (modes, get_kwargs) in pipelines.items()
    }
