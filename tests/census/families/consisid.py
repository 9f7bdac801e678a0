import diffusers

from tests.census.builders import IMAGE_TEXT, build_model, make_default_cfg_modes, make_text_arguments
from tests.census.entry import Entry, Mode
from tests.support.tiny import EXTRA_MODEL_CONFIGS, PipelineCase
from tests.support.variants import build_component, make_image, make_noise

CONFIG = EXTRA_MODEL_CONFIGS["cogvideox"] | {
    "num_attention_heads": 3,
    "attention_head_dim": 16,
    "in_channels": 8,
    "num_layers": 6,
}
CONFIG |= {"use_rotary_positional_embeddings": True, "use_learned_positional_embeddings": True, "sample_frames": 5}
FACE = {"is_train_face": True, "cross_attn_dim_head": 4, "cross_attn_num_heads": 2, "LFE_output_dim": 32}
FACE |= {"LFE_id_dim": 6, "LFE_vit_dim": 8, "LFE_depth": 1, "LFE_dim_head": 4, "LFE_num_heads": 2}
FACE |= {"LFE_num_id_token": 2, "LFE_num_querie": 3, "LFE_num_scale": 1}
VAE = {"block_out_channels": [4] * 4, "latent_channels": 4, "layers_per_block": 1, "norm_num_groups": 2}


def build_consisid():
    # diffusers exports the class only where OpenCV is installed, which it needs only to draw key points.
    from diffusers.pipelines.consisid.pipeline_consisid import ConsisIDPipeline

    model = build_model("ConsisIDTransformer3DModel", CONFIG | FACE)
    vae = build_component("AutoencoderKLCogVideoX", VAE)
    scheduler = diffusers.CogVideoXDPMScheduler(prediction_type="v_prediction", clip_sample=False)
    arguments = make_text_arguments() | {
        "image": make_image(),
        "height": 32,
        "width": 48,
        "num_frames": 5,
        "num_inference_steps": 4,
    }
    arguments |= {"id_cond": make_noise(1, 6), "id_vit_hidden": [make_noise(1, 4, 8)], "output_type": "latent"}
    return PipelineCase(ConsisIDPipeline(None, None, vae, model, scheduler), arguments)


MODES = make_default_cfg_modes(6.0, "uc") | {"dynamic CFG": Mode({"use_dynamic_cfg": True}, ("uc",))}
ENTRIES = {"ConsisIDPipeline": Entry(build_consisid, {"transformer_blocks": IMAGE_TEXT}, MODES)}
