"""Writes a pipeline's transformers as ONNX graphs, weights and a manifest. docs/engines.md has the format."""

import shutil
from collections.abc import Hashable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from tqdm import tqdm

from s2fast.blocks.fused.models import get_fused_block_spec
from s2fast.blocks.fused.models.wan import TEXT_TOKEN_COUNT
from s2fast.engines.block_graph import compute_standard_attention, export_block_graph, get_block_cache_key
from s2fast.engines.embed_head import EmbedHeadExporter, InputShapes
from s2fast.engines.trace import OPSET, OnnxGraph
from s2fast.engines.weights import WeightReader, iter_weight_readers
from s2fast.errors import OptionError
from s2fast.guidance.mask_pool import build_mask_pool
from s2fast.options import Options
from s2fast.pipelines.components import Pipeline
from s2fast.pipelines.transformer_resolver import TransformerResolver
from s2fast.runtime.transformer import TransformerHandle
from s2fast.utils.atomic_io import write_json

FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"
MASK_ORDER_LENGTH = 1000  # the number of steps whose masks the manifest lists


def _get_sd3_input_shapes(pipe: Pipeline, model: Any) -> InputShapes:
    return {
        "hidden_states": ("batch", model.config.in_channels, "height", "width"),
        "encoder_hidden_states": ("batch", "text_tokens", model.config.joint_attention_dim),
        "pooled_projections": ("batch", model.config.pooled_projection_dim),
        "timestep": ("batch",),
    }


def _get_wan_input_shapes(pipe: Pipeline, model: Any) -> InputShapes:
    config = model.config
    shapes: dict[str, tuple[int | str, ...]] = {
        "hidden_states": ("batch", config.in_channels, "frames", "height", "width"),
        "encoder_hidden_states": ("batch", TEXT_TOKEN_COUNT if config.image_dim else "text_tokens", config.text_dim),
        "timestep": ("batch", "tokens") if pipe.config.get("expand_timesteps") else ("batch",),
    }
    if config.image_dim:  # CLIP tokens of one image, or of the first and the last frame
        shapes["encoder_hidden_states_image"] = "batch", config.pos_embed_seq_len or 257, config.image_dim
    return shapes


# Pipeline class name -> a function of (pipeline, transformer) that returns the shapes of the transformer's inputs.
INPUT_SHAPE_GETTERS = {
    **{f"StableDiffusion3{task}Pipeline": _get_sd3_input_shapes for task in ("", "Img2Img", "Inpaint")},
    **{f"Wan{task}Pipeline": _get_wan_input_shapes for task in ("", "ImageToVideo", "VideoToVideo")},
}


def export_pipeline(pipe: Pipeline, options: Options, directory: Path) -> None:
    """Write the manifest to the empty `directory`, and the files of each transformer to a subdirectory of it."""
    if isinstance(options.s2_scale, tuple):
        raise OptionError(
            f"s2_scale must be a single number, not {options.s2_scale}, because an export supports any step count."
        )
    get_input_shapes = INPUT_SHAPE_GETTERS[type(pipe).__name__]
    transformers = {
        transformer.name: _export_transformer(
            transformer, get_input_shapes(pipe, transformer.model), options, directory
        )
        for transformer in TransformerResolver().validate_pipeline(pipe)
    }
    manifest = {
        "format": FORMAT_VERSION,
        "opset": OPSET,
        "pipeline": type(pipe).__name__,
        "boundary_ratio": pipe.config.get("boundary_ratio"),
        "scheduler": {"class": type(pipe.scheduler).__name__, "config": _serialize_config(pipe.scheduler.config)},
        "guidance": {name: getattr(options, name) for name in ("s2_scale", "s2_seed", "interval")},
        "transformers": transformers,
    }
    write_json(directory / MANIFEST_FILE, manifest)


def _export_transformer(
    transformer: TransformerHandle, input_shapes: InputShapes, options: Options, directory: Path
) -> dict[str, Any]:
    """Write the graphs and weights of `transformer`, and return its entry in the manifest."""
    spec, pool = transformer.spec, build_mask_pool(transformer.block_list_lengths, options)
    (directory / transformer.name).mkdir()
    graphs: dict[str, dict[str, Any]] = {}

    def write_graph(name: str, graph: OnnxGraph, readers: Mapping[str, WeightReader]) -> None:
        file = f"{transformer.name}/{name}.onnx"
        (directory / file).write_bytes(graph.serialized)
        inputs = {key: shape for key, shape in graph.inputs.items() if key not in readers}
        weight_names = [key for key in graph.inputs if key in readers]
        graphs[name] = {"file": file, "inputs": inputs, "weights": weight_names, "outputs": graph.outputs}

    def write_weights(name: str, graph_name: str, readers: Mapping[str, WeightReader]) -> dict[str, str]:
        file, graph = f"{transformer.name}/{name}.safetensors", graphs[graph_name]
        save_file({key: readers[key]().detach().contiguous() for key in graph["weights"]}, directory / file)
        shutil.copymode(directory / graph["file"], directory / file)  # safetensors ignores the umask
        return {"graph": graph_name, "weights": file}

    exporter = EmbedHeadExporter(transformer.model, spec.block_lists[0], spec.get_passthrough(0), input_shapes)
    write_graph("embed", exporter.export_embed(), exporter.weight_readers)
    write_graph("head", exporter.export_head(), exporter.weight_readers)
    graph_names: dict[Hashable, str] = {}  # blocks with equal cache keys use one graph
    block_entries, bindings = [], exporter.get_block_bindings()
    blocks = tqdm(transformer.blocks, f"Exporting {transformer.name}", unit="block", leave=False, disable=None)
    for index, block in enumerate(blocks):
        block_spec, readers = get_fused_block_spec(block), dict(iter_weight_readers(block))
        name = graph_names.setdefault(get_block_cache_key(block, block_spec), f"kind-{len(graph_names)}")
        if name not in graphs:
            write_graph(name, export_block_graph(block, block_spec, bindings, compute_standard_attention), readers)
        block_entries.append(write_weights(f"block-{index}", name, readers))
    unique_masks = pool.unique_step_masks
    assert isinstance(options.s2_seed, int)
    return {
        "config": _serialize_config(transformer.model.config),
        "dtype": str(bindings.tensors["hidden_states"].dtype).removeprefix("torch."),
        "graphs": graphs,
        "embed": write_weights("embed", "embed", exporter.weight_readers),
        "blocks": block_entries,
        "head": write_weights("head", "head", exporter.weight_readers),
        "pool": unique_masks,
        "order": [unique_masks.index(masks) for masks in islice(pool.draw_masks(options.s2_seed), MASK_ORDER_LENGTH)],
    }


def _serialize_config(config: Any) -> dict[str, Any]:
    """Return `config` without diffusers' private keys, which include a local path. Infinities become strings."""
    return {
        key: str(value) if value in (-float("inf"), float("inf")) else value
        for key, value in config.items()
        if not key.startswith("_")
    }
