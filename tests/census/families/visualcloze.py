import torch

from tests.census.builders import TEXT_IMAGE
from tests.census.entry import Entry, Mode
from tests.support.tiny import PipelineCase, make_case
from tests.support.variants import IMAGE_VAE, build_component, convert_pipeline, make_image, make_noise

BLOCKS = {"transformer_blocks": TEXT_IMAGE, "single_transformer_blocks": TEXT_IMAGE}


def encode_prompt(**arguments):
    return make_noise(1, 5, 12), make_noise(1, 8), torch.zeros(5, 3)


def build_visualcloze(name, **arguments):
    components = {"vae": build_component("AutoencoderKL", IMAGE_VAE), "resolution": 32}
    pipe = convert_pipeline(make_case("flux", depth=6, in_channels=288, out_channels=16), name, components).pipe
    arguments |= {"task_prompt": "color it", "content_prompt": "a sheep", "num_inference_steps": 4}
    return PipelineCase(
        pipe, arguments | {"image": [[make_image(), make_image(1)], [make_image(2), None]], "output_type": "latent"}
    )


def build_generation():
    case = build_visualcloze("VisualClozeGenerationPipeline")
    case.pipe.encode_prompt = encode_prompt
    return case


def build_two_stages():
    case = build_visualcloze("VisualClozePipeline", upsampling_height=32, upsampling_width=48)
    case.pipe.encode_prompt = encode_prompt  # `build_cast_case` casts only the stubs of the outer pipeline
    for stage in (case.pipe.generation_pipe, case.pipe.upsampling_pipe):
        stage.encode_prompt = lambda *args, **kwargs: case.pipe.encode_prompt(*args, **kwargs)
        stage.set_progress_bar_config(disable=True)
    return case


ENTRIES = {
    "VisualClozePipeline": Entry(build_two_stages, BLOCKS, {"CFG off": Mode()}),
    "VisualClozeGenerationPipeline": Entry(build_generation, BLOCKS, {"CFG off": Mode()}),
}
