"""The real `diffusers serve`, over HTTP on loopback."""

import json
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import diffusers
import pytest
import torch

import s2fast
from s2fast.runtime.cuda_graphs import cache as graphs
from tests.support import saved_models
from tests.support.server import build_servable_sd3, run_server, run_server_thread
from tests.support.tiny import make_case


def test_concurrent_requests_match_serial_results_without_memory_growth(tmp_path):
    pytest.importorskip("uvicorn")
    pytest.importorskip("fastapi")
    model = saved_models.save_pipeline(build_servable_sd3, tmp_path / "model")
    pipe = s2fast.compile(diffusers.DiffusionPipeline.from_pretrained(model))
    request_bodies = [
        {"height": height, "width": 8, "s2_scale": scale, "s2_seed": s2_seed, "step_budget": budget}
        for height in (8, 12, 16)
        for scale, s2_seed, budget in ((0.0, 0, 1), (2.0, 0, 1.0), (2.0, 1, 1.0), (2.0, 1, 0.5))
    ]
    expected_images = [
        pipe("a cat", **x, num_inference_steps=2, generator=torch.Generator().manual_seed(5))[0][0].tobytes()
        for x in request_bodies
    ]
    assert len(set(expected_images)) == len(request_bodies)
    with run_server(model, tmp_path) as (server, send_request), ThreadPoolExecutor(8) as clients:
        with pytest.raises(urllib.error.HTTPError) as error_info:
            send_request(s2_scale=-1)
        assert error_info.value.code == 400 and b"s2_scale" in error_info.value.read()
        rss_samples = []
        for request_indices in (range(100), range(100, 200)):
            results = clients.map(lambda i: send_request(**request_bodies[i % 12], steps=2, seed=5), request_indices)
            assert list(results) == [expected_images[i % 12] for i in request_indices]
            rss_samples.append(server.memory_info().rss)
    assert rss_samples[1] - rss_samples[0] < 20 * 2**20


def test_other_sizes_do_not_evict_warmed_up_graphs(graph_config, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_SHAPES", 1)
    case = make_case("sd3", graph_config.device, steps=1).compile(pool=[(3,)])
    for height in (16, 32):
        s2fast.warmup(case.pipe, **case.arguments | {"height": height})
    graph_usage = []
    for height in (48, 64, 16, 32):
        case(height=height, callback_on_step_end=lambda *_: {})
        graph_usage.append((case.run.cuda_graphs, case.run.captures))
    assert graph_usage == [(True, 1), (False, 0), (True, 0), (True, 0)]


def test_settings_replace_the_defaults_of_a_published_manifest(tmp_path):
    pytest.importorskip("uvicorn")
    model = saved_models.save_pipeline(build_servable_sd3, tmp_path / "model")
    parameters = {"seed": {"type": "integer"}, "steps": {"type": "integer", "default": 9}}
    task = {"inputs": {"prompt": {"type": "text"}}, "outputs": {"image": {"type": "image"}}, "parameters": parameters}
    Path(model, "gms.json").write_text(json.dumps({"id": "published", "tasks": {"text_to_image": task}}))
    pipe = s2fast.compile(diffusers.DiffusionPipeline.from_pretrained(model), s2_scale=2, s2_seed="generator")
    generator = torch.Generator().manual_seed(5)
    expected = pipe("a cat", num_inference_steps=2, guidance_scale=2, generator=generator).images[0]
    s2fast.save_settings(pipe, tmp_path / "settings.json")
    arguments = [model, "--dtype", "fp32", "--device-map", "cpu", "--output-dir", str(tmp_path)]
    options = s2fast.load_settings(tmp_path / "settings.json")
    with run_server_thread(lambda flags: s2fast.serve([*arguments, *flags], **options), "published") as client:
        assert client.request_pixels("a cat", seed=5).tobytes() == expected.tobytes()
