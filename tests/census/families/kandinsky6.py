import diffusers

from tests.census.builders import IMAGE, build_case, build_model, make_default_cfg_modes, make_text_arguments
from tests.census.entry import Entry, Mode
from tests.support.tiny import ROPE, PipelineCase
from tests.support.variants import build_component, make_noise

CONFIG = {"in_visual_dim": 4, "time_dim": 8, "model_dim": 32, "ff_dim": 48, "num_visual_blocks": 6, "axes_dims": ROPE}


def build_with_audio():
    config = CONFIG | {"out_visual_dim": 4, "in_audio_dim": 8, "out_audio_dim": 8, "num_text_blocks": 1}
    config |= {"in_text_dim": 12, "in_text_dim2": 6, "ca_rope": True, "cross_gates": True}
    arguments = (
        make_text_arguments(batch=2)
        | make_text_arguments(batch=2, shape=(6,), name="pooled_prompt_embeds")
        | {"num_frames": 5}
    )
    case = build_case("Kandinsky6TI2VAPipeline", build_model("Kandinsky6Transformer3DModel", config), arguments)
    case.pipe.audio_vae = case.pipe.vocoder = "unused"  # required for audio, though latents are not decoded
    return case


def build_super_resolution():
    """Return a case with two tiles of four steps. The scheduler integrates three predicted points of a trajectory."""
    model = build_model("Kandinsky6SRTransformer3DModel", CONFIG | {"out_visual_dim": 12, "tile_sizes": [(128, 128)]})
    sizes = {f"{side}_block_out_channels": [4] * 5 for side in ("encoder", "decoder")}
    vae = build_component("Kandinsky6SRVAE", sizes | {"latent_channels": 4, "layers_per_block": 1})
    pipe = diffusers.Kandinsky6SRPipeline(model, vae, diffusers.PiflowScheduler(n_grid=3, num_policy_substeps=8))
    return PipelineCase(
        pipe, {"video": make_noise(1, 1, 3, 64, 96).sigmoid(), "num_inference_steps": 4, "output_type": "pt"}
    )


MODES = make_default_cfg_modes(5.0, "c", "u") | {"no audio": Mode({"sample_audio": False}, ("c", "u"), -4.0)}
ENTRIES = {
    "Kandinsky6SRPipeline": Entry(build_super_resolution, {"visual_transformer_blocks": IMAGE}, {"CFG off": Mode()}),
    "Kandinsky6TI2VAPipeline": Entry(build_with_audio, {"visual_transformer_blocks": ("vis", "aud")}, MODES),
}
