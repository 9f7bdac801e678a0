"""The main pipelines and their variants, such as img2img and ControlNet, with small seeded weights."""

import diffusers
import numpy as np
import torch
from diffusers.models.attention_processor import SD3IPAdapterJointAttnProcessor2_0
from diffusers.models.embeddings import IPAdapterTimeImageProjection
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit, pipeline_qwenimage_edit_plus
from PIL import Image

from s2fast.bench.models import build_seeded_model
from s2fast.demo.assemble import assemble_pipeline
from tests.support.tiny import PipelineCase, make_case

LATENT_STATISTICS = {"z_dim": 4, "latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
VIDEO_VAE = {"base_dim": 3, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1} | LATENT_STATISTICS
IMAGE_VAE = {
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "block_out_channels": [4] * 4,
    "norm_num_groups": 2,
    "shift_factor": 0.0,
}


def make_noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def make_image(seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (32, 48, 3), np.uint8))


def build_component(class_name, config):
    model = build_seeded_model(getattr(diffusers, class_name), config, torch.float32, "cpu")
    # ControlNet pipelines sample from it with the global RNG, so its variance is set to 0.
    if class_name == "AutoencoderKL":
        model.quant_conv.bias.data[model.config.latent_channels :] = -100
    return model


def convert_pipeline(case, name, components=(), **arguments):
    """Return a case of the pipeline class `name`, with the components of `case` and those in `components`."""
    existing_components = {key: x for key, x in case.pipe.components.items() if x is not None}
    return PipelineCase(assemble_pipeline(name, **existing_components | dict(components)), case.arguments | arguments)


def override_arguments(case, **arguments):
    return PipelineCase(case.pipe, case.arguments | arguments)


def build_sd3_img2img(name, **arguments):
    vae = build_component("AutoencoderKL", IMAGE_VAE | {"latent_channels": 16})
    return convert_pipeline(
        make_case("sd3.5", steps=6, in_channels=16, out_channels=16), name, {"vae": vae}, **arguments
    )


def build_sd3_controlnet(name="StableDiffusion3ControlNetPipeline", controlnet_count=1, extra_channels=0, **arguments):
    case = make_case("sd3")
    config = {key: x for key, x in case.model.config.items() if not key.startswith("_")}
    controlnet = build_component(
        "SD3ControlNetModel", config | {"num_layers": 3, "extra_conditioning_channels": extra_channels}
    )
    for parameter in controlnet.parameters():
        if not parameter.any():  # a zero-initialized ControlNet would have no effect
            parameter.data = 0.1 * make_noise(*parameter.shape)
    controlnets, control = (
        (controlnet, make_image())
        if controlnet_count == 1
        else ([controlnet, controlnet], [make_image(), make_image(1)])
    )
    components = {"vae": build_component("AutoencoderKL", IMAGE_VAE), "controlnet": controlnets}
    return convert_pipeline(case, name, components, control_image=control, **arguments)


def build_sd3_ip_adapter():
    case = make_case("sd3.5")
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        case.model.image_proj = IPAdapterTimeImageProjection(6, 8, 16, 1, 8, 2, 3).eval()
        processors = {name: SD3IPAdapterJointAttnProcessor2_0(32, 8, 16, 16) for name in case.model.attn_processors}
    case.model.set_attn_processor(
        {k: x if ".attn." in k else case.model.attn_processors[k] for k, x in processors.items()}
    )
    return override_arguments(case, ip_adapter_image_embeds=make_noise(2, 4, 6))


def convert_wan_pipeline(case, name, components=(), **arguments):
    return convert_pipeline(
        case, name, {"vae": build_component("AutoencoderKLWan", VIDEO_VAE), **dict(components)}, **arguments
    )


def build_wan_image_to_video():
    case = make_case("wan2.1", in_channels=12, image_dim=6, added_kv_proj_dim=32)
    text = {f"{prefix}prompt_embeds": make_noise(1, 512, 12, seed=len(prefix)) for prefix in ("", "negative_")}
    # diffusers accepts image embeddings only from an image encoder.
    case = convert_wan_pipeline(case, "WanImageToVideoPipeline", image=make_image(), **text)
    case.pipe.encode_image = lambda image, device: make_noise(1, 3, 6).to(device)
    return case


def build_wan_video_to_video():
    case = convert_wan_pipeline(make_case("wan2.1", steps=6), "WanVideoToVideoPipeline", strength=0.5)
    del case.arguments["num_frames"]
    return override_arguments(case, video=[make_image(i) for i in range(5)])


def build_wan_vace():
    case = make_case("wan2.1")
    config = {key: x for key, x in case.model.config.items() if not key.startswith("_")}
    model = build_component("WanVACETransformer3DModel", config | {"vace_layers": [0, 3, 7], "vace_in_channels": 72})
    video, mask = [make_image(i) for i in range(5)], [make_image(9).convert("L")] * 5
    return convert_wan_pipeline(
        case, "WanVACEPipeline", {"transformer": model}, video=video, mask=mask, conditioning_scale=0.8
    )


def build_flux_img2img(name, **arguments):
    vae = build_component("AutoencoderKL", IMAGE_VAE | {"latent_channels": 1})
    return convert_pipeline(
        make_case("flux", steps=6), name, {"vae": vae}, image=make_image(), true_cfg_scale=3.0, **arguments
    )


def build_qwen_padded():
    masks = {"prompt_embeds_mask": [[1, 1, 1, 0, 0], [1] * 5], "negative_prompt_embeds_mask": [[1, 0, 0, 0, 0]] * 2}
    return override_arguments(make_case("qwen", batch=2), **{name: torch.tensor(mask) for name, mask in masks.items()})


def build_qwen_edit(name, **config):
    """Return a Qwen-Image-Edit case. Call `shrink_qwen_edit_inputs` before running it."""
    vae = build_component("AutoencoderKLQwenImage", VIDEO_VAE)
    return convert_pipeline(
        make_case("qwen", in_channels=16, out_channels=4, **config), name, {"vae": vae}, image=make_image()
    )


def shrink_qwen_edit_inputs(monkeypatch):
    """Keep input images at 48×32. Qwen-Image-Edit would otherwise resize them to one megapixel."""
    monkeypatch.setattr(pipeline_qwenimage_edit, "calculate_dimensions", lambda area, ratio: (48, 32, None))
    monkeypatch.setattr(pipeline_qwenimage_edit_plus, "calculate_dimensions", lambda area, ratio: (48, 32))


def build_cogvideox_with_rope():
    """Return a case whose token count equals the CFG batch size, 2, so its rotary angles look like a batch."""
    return override_arguments(make_case("cogvideox", size=(16, 16), use_rotary_positional_embeddings=True))


VARIANTS = {
    "sd3": lambda: make_case("sd3"),
    "sd3-img2img": lambda: build_sd3_img2img("StableDiffusion3Img2ImgPipeline", image=make_image(), strength=0.5),
    "sd3-inpaint": lambda: build_sd3_img2img(
        "StableDiffusion3InpaintPipeline", image=make_image(), mask_image=make_image(1).convert("L"), strength=0.5
    ),
    "sd3-controlnet": build_sd3_controlnet,
    "sd3-two-controlnets": lambda: build_sd3_controlnet(controlnet_count=2, controlnet_conditioning_scale=[0.5, 0.8]),
    "sd3-controlnet-inpaint": lambda: build_sd3_controlnet(
        "StableDiffusion3ControlNetInpaintingPipeline", extra_channels=1, control_mask=make_image(1).convert("L")
    ),
    "sd3-ip-adapter": build_sd3_ip_adapter,
    "wan": lambda: make_case("wan2.1"),
    "wan-i2v": build_wan_image_to_video,
    "wan2.2-i2v": lambda: convert_wan_pipeline(
        make_case("wan2.2", in_channels=12), "WanImageToVideoPipeline", {"boundary_ratio": 0.8}, image=make_image()
    ),
    "wan2.2-per-token": lambda: convert_wan_pipeline(
        make_case("wan2.1"), "WanImageToVideoPipeline", {"expand_timesteps": True}, image=make_image()
    ),
    "wan-v2v": build_wan_video_to_video,
    "wan-vace": build_wan_vace,
    "dit": lambda: make_case("dit"),
    "flux": lambda: make_case("flux"),
    "flux-true-cfg": lambda: override_arguments(make_case("flux", batch=2), true_cfg_scale=3.0),
    "flux-img2img": lambda: build_flux_img2img("FluxImg2ImgPipeline", strength=0.5),
    "flux-kontext": lambda: build_flux_img2img("FluxKontextPipeline", max_area=32 * 48, _auto_resize=False),
    "qwen": lambda: make_case("qwen"),
    "qwen-no-negative": lambda: override_arguments(make_case("qwen"), negative_prompt_embeds=None),
    "qwen-padded": build_qwen_padded,
    "qwen-edit": lambda: build_qwen_edit("QwenImageEditPipeline"),
    "qwen-edit-plus": lambda: build_qwen_edit("QwenImageEditPlusPipeline", zero_cond_t=True),
    "pixart": lambda: make_case("pixart", batch=2),
    "sana": lambda: make_case("sana", batch=2),
    "cogvideox": lambda: make_case("cogvideox"),
    "cogvideox-dynamic": lambda: override_arguments(make_case("cogvideox"), use_dynamic_cfg=True),
    "cogvideox-rope": build_cogvideox_with_rope,
    "hunyuan": lambda: make_case("hunyuan"),
    "hunyuan-true-cfg": lambda: override_arguments(make_case("hunyuan"), true_cfg_scale=3.0),
    "ltx": lambda: make_case("ltx"),
    "ltx-rescale": lambda: override_arguments(make_case("ltx"), guidance_rescale=0.7),
}


def make_variant(name, device="cpu"):
    case = VARIANTS[name]()
    case.pipe.to(device).set_progress_bar_config(disable=True)
    return override_arguments(case, **{key: x.to(device) for key, x in case.arguments.items() if torch.is_tensor(x)})
