from tests.census.builders import HEADS, IMAGE, build_case, build_model, make_default_cfg_modes, make_text_arguments
from tests.census.entry import Entry
from tests.support.tiny import ROPE
from tests.support.variants import make_noise


def build_nucleusmoe_image():
    config = HEADS | {"in_channels": 16, "out_channels": 4, "num_layers": 6, "num_key_value_heads": 1}
    config |= {"joint_attention_dim": 12, "axes_dims_rope": ROPE, "num_experts": 4, "moe_intermediate_dim": 8}
    model = build_model("NucleusMoEImageTransformer2DModel", config | {"capacity_factors": 2.0})
    for seed, (name, parameter) in enumerate(model.named_parameters()):
        if ".experts." in name:  # these start uninitialized
            parameter.data = 0.1 * make_noise(*parameter.shape, seed=seed)
    return build_case("NucleusMoEImagePipeline", model, make_text_arguments("prompt_embeds_mask", 2))


ENTRIES = {
    "NucleusMoEImagePipeline": Entry(
        build_nucleusmoe_image, {"transformer_blocks": IMAGE}, make_default_cfg_modes(4.0, "c", "u")
    )
}
