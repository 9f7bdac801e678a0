from types import SimpleNamespace
from unittest.mock import patch

import diffusers

from tests.census.builders import IMAGE, build_case, build_model
from tests.census.entry import Entry, Mode
from tests.support.variants import IMAGE_VAE, build_component, make_image


def tokenize_prompt(prompt):
    """Encode the last five words, because every prompt starts with the same template."""
    return SimpleNamespace(input_ids=[1, *(3 + sum(word.encode()) % 60 for word in prompt.split()[-5:])])


def create_processor(tokenizer, max_image_size):
    """Return the stock processor without running its constructor, which needs torchvision."""
    from diffusers.pipelines.omnigen.processor_omnigen import OmniGenCollator, OmniGenMultiModalProcessor

    processor = object.__new__(OmniGenMultiModalProcessor)
    processor.text_tokenizer, processor.max_image_size, processor.collator = (
        tokenize_prompt,
        max_image_size,
        OmniGenCollator(),
    )
    processor.image_transform = lambda image: diffusers.image_processor.VaeImageProcessor().preprocess(image)[0]
    return processor


def build_omnigen():
    config = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 48}
    config |= {"num_layers": 6, "vocab_size": 64, "pad_token_id": 2, "pos_embed_max_size": 8, "time_step_dim": 8}
    config |= {"rope_scaling": {"short_factor": [1.0] * 8, "long_factor": [2.0] * 8}}
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(invert_sigmas=True, num_train_timesteps=1)
    model, vae = build_model("OmniGenTransformer2DModel", config), build_component("AutoencoderKL", IMAGE_VAE)
    with patch(
        "diffusers.pipelines.omnigen.pipeline_omnigen.OmniGenMultiModalProcessor", create_processor, create=True
    ):
        return build_case("OmniGenPipeline", model, {"prompt": ["a red book", "a sheep"]}, scheduler, vae=vae)


IMAGE_ARGUMENTS = {"prompt": "paint <img><|image_1|></img> red", "input_images": [make_image()]}
MODES = {
    "CFG on": Mode({}, ("cu",), -1.5),
    # The loop makes the unconditional prediction even where its weight is zero.
    "CFG off": Mode({"guidance_scale": 1.0}, ("cu",)),
    "input image": Mode(IMAGE_ARGUMENTS, ("cup",), -0.6),
    "image scale above text scale": Mode(IMAGE_ARGUMENTS | {"guidance_scale": 1.5}, ("cup",), -0.6),
}
ENTRIES = {"OmniGenPipeline": Entry(build_omnigen, {"layers": IMAGE}, MODES)}
