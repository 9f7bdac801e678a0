"""Builds the census entry of a modular pipeline from the components and arguments of another case."""

from dataclasses import replace

from diffusers import modular_pipelines

from tests.census.builders import SEQUENTIAL
from tests.census.entry import Entry, Mode
from tests.support.tiny import PipelineCase

CFG_OFF = {"CFG off": Mode()}


def build_modular_case(name, components, optional_arguments, arguments=()):
    """Return a case of the class `name` that has only its denoising blocks, which need no encoder or decoder.

    `components` may include config values. Those `components` and `optional_arguments` that the blocks do not declare
    are omitted. `arguments` are always passed.
    """
    cls = getattr(modular_pipelines, name)
    blocks = getattr(modular_pipelines, cls.default_blocks_name)().sub_blocks["denoise"]
    pipe = cls(blocks=blocks)
    declared_names = {x.name for x in (*blocks.expected_components, *blocks.expected_configs)}
    pipe.update_components(**{key: x for key, x in components.items() if key in declared_names and x is not None})
    for vae_name in {"vae", "audio_vae"} - declared_names:
        setattr(pipe, vae_name, components.get(vae_name))  # the blocks still read its scale factors
    input_names = {x.name for x in blocks.inputs}
    accepted_arguments = {key: x for key, x in optional_arguments.items() if key in input_names}
    return PipelineCase(pipe, accepted_arguments | {"output": ["latents"]} | dict(arguments))


def convert_entry(name, standard_entry, modes, components=(), **arguments):
    """Return the entry of the modular pipeline `name`, with the models and arguments of `standard_entry`."""

    def build():
        case = standard_entry.build()
        return build_modular_case(name, case.pipe.components | dict(components), case.arguments, arguments)

    return replace(standard_entry, build=build, modes=modes)


def make_modular_entry(name, build_components, blocks, modes, arguments, **fields):
    """Return the entry of a modular pipeline that has no standard counterpart."""
    return Entry(lambda: build_modular_case(name, build_components(), {}, arguments), blocks, modes, **fields)


def make_guider_modes(*guider_names, **fields):
    """Return the modes with λ = 4 and with λ = 1 in each guider. `fields` are those of `Mode`."""

    def make_configs(scale):
        config = {"guidance_scale": scale, "enabled": True, "use_original_formulation": False}
        return dict.fromkeys(guider_names or ["guider"], config)

    return {
        "CFG on": Mode({}, SEQUENTIAL, -3.0, make_configs(4.0), **fields),
        "CFG off": Mode(guider_configs=make_configs(1.0), **fields),
    }
