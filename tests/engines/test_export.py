"""`s2fast export`, as read by a host program that follows only docs/engines.md."""

import json

import diffusers
import pytest
import torch
from safetensors.numpy import load_file

from s2fast.cli import main
from tests.support import saved_models
from tests.support.markers import mark_exhaustive
from tests.support.oracle import compute_max_relative_error, remove_blocks
from tests.support.tiny import make_case
from tests.support.variants import make_noise, make_variant

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.usefixtures("cached_embed_head_traces")


def run_exported_model(directory, transformer, inputs, mask=()):
    """Return the prediction of the manifest entry `transformer`, without the blocks in `mask`."""
    values = {name: x.numpy() for name, x in inputs.items()}

    def run_stage(stage, tensors):
        graph = transformer["graphs"][stage["graph"]]
        session = onnxruntime.InferenceSession(directory / graph["file"])
        outputs = session.run(
            graph["outputs"],
            {name: tensors[name] for name in graph["inputs"]} | load_file(directory / stage["weights"]),
        )
        return {name.removeprefix("next_"): x for name, x in zip(graph["outputs"], outputs, strict=True)}

    state = run_stage(transformer["embed"], values)
    for index, block in enumerate(transformer["blocks"]):
        if index not in mask:
            state |= run_stage(block, state)
    return torch.from_numpy(
        run_stage(transformer["head"], values | {"last_hidden_states": state["hidden_states"]})["prediction"]
    )


def export_pipeline(pipe, directory, *flags):
    """Return the export's directory after moving it, and its manifest, which must have no NaN or Infinity."""
    pipe.save_pretrained(directory / "model")
    assert main(["export", str(directory / "model"), "--out", str(directory / "original directory"), *flags]) == 0
    moved_directory = (directory / "original directory").rename(directory / "moved")
    return moved_directory, json.loads((moved_directory / "manifest.json").read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize("name", ["sd3.5", *map(mark_exhaustive, ["wan2.2", "wan2.2-per-token", "wan-i2v"])])
@torch.no_grad()
def test_moved_export_matches_full_network_and_subnetwork_at_any_size(name, tmp_path):
    case = make_variant(name) if "-" in name else make_case(name)
    directory, manifest = export_pipeline(case.pipe, tmp_path, "--s2-seed", "5", "--drop-ratio", "0.2")
    for path in directory.rglob("*.*"):
        content = path.read_bytes()
        assert str(tmp_path).encode() not in content and b"site-packages" not in content, path
    case.compile(s2_seed=5, drop_ratio=0.2)()
    for attribute, transformer in manifest["transformers"].items():
        model, masks = getattr(case.pipe, attribute), [transformer["pool"][i] for i in transformer["order"][:4]]
        assert masks == json.loads(json.dumps(case.run.masks))
        for (batch, frames, height, width, text_length), mask in (
            ((1, 1, 2, 2, 1), ()),
            ((2, 3, 6, 10, 9), masks[0][0]),
        ):
            sizes = {"batch": batch, "frames": frames, "height": height, "width": width, "text_tokens": text_length}
            sizes["tokens"] = frames * height * width // 4
            shapes = transformer["graphs"]["embed"]["inputs"]
            inputs = {key: make_noise(*(sizes.get(x, x) for x in shape)) for key, shape in shapes.items()}
            inputs["timestep"] = 30 * inputs["timestep"].abs()
            with remove_blocks(model, mask):
                expected = model(**inputs).sample
            assert compute_max_relative_error(run_exported_model(directory, transformer, inputs, mask), expected) < 1e-5


@pytest.mark.parametrize(("dtype", "element_type"), [mark_exhaustive("fp16", 10), ("bf16", 16)])
def test_16_bit_graphs_are_strongly_typed_with_norms_and_softmax_in_fp32(tmp_path, dtype, element_type):
    directory, manifest = export_pipeline(make_case("wan2.1", depth=3).pipe, tmp_path, "--dtype", dtype)
    model = onnx.shape_inference.infer_shapes(
        onnx.load(directory / "transformer/kind-0.onnx"), check_type=True, strict_mode=True
    )
    types = {x.name: x.type.tensor_type.elem_type for x in (*model.graph.value_info, *model.graph.input)}
    op_types = {(node.op_type, types.get(node.input[0])) for node in model.graph.node}
    checked_ops = ("Gemm", "Softmax", "LayerNormalization", "ReduceMean", "ScatterND")
    assert {x for x in op_types if x[0] in checked_ops} == {
        ("Gemm", element_type),
        *((name, onnx.TensorProto.FLOAT) for name in checked_ops[1:4]),
    }
    assert sum(len(x.raw_data) for x in model.graph.initializer) < 1000  # no weight counts toward ONNX's 2 GB limit
    assert manifest["format"] == 1
    assert len({path.stat().st_mode for path in directory.rglob("*.*")}) == 1


def test_failed_or_rejected_export_leaves_files_unchanged(tmp_path, capsys, monkeypatch):
    model = saved_models.save_pipeline(lambda: make_case("wan2.1").pipe, tmp_path / "model")
    output_directory = tmp_path / "output"
    assert main(["export", model, "--out", model]) == 1
    assert "not an empty directory" in capsys.readouterr().err
    unsupported_model = saved_models.save_pipeline(saved_models.build_dit, tmp_path / "dit")
    assert main(["export", unsupported_model, "--out", str(output_directory)]) == 1
    assert "not DiTPipeline" in capsys.readouterr().err

    def raise_disk_full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("s2fast.cli.commands.export.writer.EmbedHeadExporter.export_head", raise_disk_full)
    assert main(["export", model, "--out", str(output_directory)]) == 1
    assert not any(output_directory.iterdir())
    assert diffusers.DiffusionPipeline.load_config(model)
