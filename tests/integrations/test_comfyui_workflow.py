"""The node's directory and example workflow, in ComfyUI's loader, validator and executor."""

import asyncio
import json
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

import s2fast
from tests.support.comfy import load_model, make_conditioning

NODE_DIRECTORY = Path(__file__).parents[2] / "custom_nodes" / "comfyui-s2fast"


@pytest.fixture
def node_classes(monkeypatch, tmp_path):
    """ComfyUI's nodes, with `tmp_path` as the directory of all models and outputs."""
    import folder_paths
    import nodes

    monkeypatch.setattr(nodes, "NODE_CLASS_MAPPINGS", nodes.NODE_CLASS_MAPPINGS.copy())
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path))
    monkeypatch.setattr(folder_paths, "filename_list_cache", {})
    for name in ("checkpoints", "s2fast"):
        (tmp_path / name).mkdir()
        monkeypatch.setitem(folder_paths.folder_names_and_paths, name, ([str(tmp_path / name)], set()))
    for path in (NODE_DIRECTORY, Path(nodes.__file__).parent / "comfy_extras" / "nodes_sd3.py"):
        assert asyncio.run(nodes.load_custom_node(str(path)))
    return nodes.NODE_CLASS_MAPPINGS


def convert_workflow(workflow, node_classes):
    """Return the prompt that the frontend sends for `workflow`."""
    sources, prompt = {link[0]: [str(link[1]), link[2]] for link in workflow["links"]}, {}
    for node in workflow["nodes"]:
        inputs, values = {x["name"]: sources[x["link"]] for x in node["inputs"]}, iter(node["widgets_values"])
        schema = node_classes[node["type"]].INPUT_TYPES()
        for name in (*schema["required"], *schema.get("optional", ())):
            if name not in inputs:
                inputs[name] = next(values)
            if name == "seed":
                next(values)  # control_after_generate
        assert not list(values)
        prompt[str(node["id"])] = {"class_type": node["type"], "inputs": inputs}
    return prompt


def test_directory_has_the_metadata_of_a_registry_node():
    from comfy_config.config_parser import extract_node_configuration

    config = extract_node_configuration(str(NODE_DIRECTORY))
    assert config.project.dependencies == (NODE_DIRECTORY / "requirements.txt").read_text().split() == ["s2fast"]
    assert (config.project.name, config.tool_comfy.display_name) == (NODE_DIRECTORY.name, "S²-Guidance (s2fast)")


def test_example_workflow_validates_and_runs(node_classes, monkeypatch, tmp_path):
    import comfy.sd
    import execution

    def execute_prompt(**node):
        """Return the latents that are decoded, with `node` merged into the S² node."""
        modified_prompt = prompt | {"2": prompt["2"] | node}
        is_valid, error, output_ids, node_errors = asyncio.run(execution.validate_prompt("0", modified_prompt, None))
        assert is_valid, (error, node_errors)
        server = Mock(client_id=None)
        executor = execution.PromptExecutor(server, cache_args={"lru": 0, "ram": 0, "ram_inactive": 0})
        executor.execute(modified_prompt, "0", {}, output_ids)
        return latents.pop()

    workflow = json.loads(next(NODE_DIRECTORY.glob("example_workflows/*.json")).read_text(encoding="utf-8"))
    prompt, latents = convert_workflow(workflow, node_classes), []
    (tmp_path / "checkpoints" / prompt["1"]["inputs"]["ckpt_name"]).touch()
    clip = SimpleNamespace(tokenize=len, encode_from_tokens_scheduled=make_conditioning)
    vae = SimpleNamespace(decode=lambda x: latents.append(x) or x[:, :3].movedim(1, -1))
    monkeypatch.setattr(comfy.sd, "load_checkpoint_guess_config", lambda *_, **__: (load_model("SD3"), clip, vae, None))
    prompt["5"]["inputs"] |= {"width": 64, "height": 64}
    prompt["6"]["inputs"] |= {"steps": 4, "seed": 11}
    result, inputs = execute_prompt(), prompt["2"]["inputs"]
    assert list(tmp_path.glob("s2fast_*.png"))
    assert not torch.equal(result, execute_prompt(inputs=inputs | {"s2_scale": 0}))

    required_inputs = {name: inputs[name] for name in node_classes["S2FastGuidance"].INPUT_TYPES()["required"]}
    assert torch.equal(result, execute_prompt(inputs=required_inputs | {"s2_seed": s2fast.derive_s2_seed(11)}))

    content = json.dumps({"type": "s2fast settings", "format": 1})
    for path in (tmp_path / "s2fast" / "settings.json", tmp_path / "outside.json"):
        path.write_text(content)
    settings_node = {"class_type": "S2FastSettings", "inputs": {"model": ["1", 0], "settings": "settings.json"}}
    assert torch.equal(result, execute_prompt(**settings_node))
    settings_node["inputs"]["settings"] = "../outside.json"
    assert not asyncio.run(execution.validate_prompt("0", prompt | {"2": settings_node}, None))[0]
