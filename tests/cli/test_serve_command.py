"""`s2fast serve`, over HTTP on loopback."""

import json
import logging
import re
import time

import numpy as np
import pytest

import s2fast
from s2fast.cli import main
from s2fast.cli.flags import get_flag_name
from tests.support.commands import ROOT, read_pixels, write_settings_file
from tests.support.server import run_server_thread

pytest.importorskip("diffusers.commands.serve")
INVALID_FIELDS = [("s2_scale", -1), ("s2_scale", "1"), ("s2_seed", -1), ("step_budget", 0), ("preset", "best")]
INVALID_FIELDS += [("steps", 0), ("height", -32)]


@pytest.fixture(scope="module")
def settings_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("serve") / "chosen.json"
    write_settings_file(
        path, options={"s2_scale": [2, 1, 1]}, arguments={"num_inference_steps": 3, "guidance_scale": 1}
    )
    return path


@pytest.fixture(scope="module")
def client(settings_path):
    argv = ["serve", "demo", "--device", "cpu", "--warmup", "Bag", "--log-level", "error", "--drop-ratio", "0.2"]
    argv += ["--settings", str(settings_path), "--output-dir", str(settings_path.parent)]
    with run_server_thread(lambda port_flags: main([*argv, *port_flags]), "demo") as client:
        yield client


def count_new_requests(client, metrics_before):
    prefix = "s2fast_requests_total "
    counts = {name: value - metrics_before[name] for name, value in client.read_metrics().items() if prefix in name}
    return {name.removeprefix(prefix): count for name, count in counts.items() if count}


def test_a_request_equals_generate_and_is_logged_and_counted(client, settings_path, caplog):
    metrics_before = client.read_metrics()
    argv = ["generate", "demo", "--prompt", "Bag", "--seed", "5", "--device", "cpu", "--drop-ratio", "0.2"]
    for parameters in ({}, {"s2_scale": 0.5, "guidance_scale": 2, "preset": "fast"}):
        flags = [f"{get_flag_name(name)}={value}" for name, value in parameters.items()]
        assert main([*argv, "--settings", str(settings_path), "--overwrite", *flags]) == 0
        with caplog.at_level(logging.INFO, "s2fast.requests"):
            pixels = client.request_pixels("Bag", seed=5, **parameters)
        assert np.array_equal(pixels, read_pixels("outputs/0001-bag-seed5.png"))
    runs = [json.loads(record.getMessage()) for record in caplog.records if record.name == "s2fast.requests"]
    assert [run["s2_scale"] for run in runs] == [[2, 1, 1], 0.5]
    assert all(run["s2_seed"] == s2fast.derive_s2_seed(5) and run["request_id"].startswith("gen_") for run in runs)
    assert count_new_requests(client, metrics_before) == {"completed": 2}
    expected = {"steps_total": 6, "call_seconds_count": 2, "queue_seconds_count": 2}
    expected["block_evaluations_total"] = sum(run["block_evaluations"] for run in runs)
    metrics = client.read_metrics()
    assert {name: metrics[f"s2fast_{name}"] - metrics_before[f"s2fast_{name}"] for name in expected} == expected


def test_the_documented_metrics_are_those_of_the_server(client, monkeypatch):
    run = s2fast.Run(1, 0, peak_memory_bytes=7)  # as on a GPU
    monkeypatch.setattr("s2fast.integrations.serving_adapter.last_run", lambda pipe: run)
    client.request_pixels("Bag")
    metrics, page = client.read_metrics(), (ROOT / "docs/deployment.md").read_text(encoding="utf-8")
    names = {re.sub("^s2fast_|_(count|sum|bucket)$", "", x.split()[0]) for x in metrics if x.startswith("s2fast_")}
    assert {name for name in names if "_created" not in name} == set(
        re.findall(r"`(\w+_(?:total|seconds|bytes))`", page)
    )
    assert metrics["s2fast_peak_memory_bytes"] == 7


def test_discovery_shows_the_defaults(client):
    (task,) = json.loads(client.send_request("/v1/models/demo")[1])["manifest"]["tasks"].values()
    assert [task["parameters"][name]["default"] for name in ("steps", "guidance_scale")] == [3, 1]


@pytest.mark.parametrize(("name", "value"), INVALID_FIELDS)
def test_an_invalid_field_gets_400_before_it_is_queued(client, name, value):
    metrics_before = client.read_metrics()
    status, response = client.request_generation("Bag", waits=False, **{name: value})
    assert (status, response["error"]["pointer"]) == (400, f"/parameters/{name}")
    assert f"{name} must be" in response["error"]["message"] and repr(value) in response["error"]["message"]
    assert count_new_requests(client, metrics_before) == {"invalid": 1}


def test_a_request_that_does_not_suit_the_settings_or_the_pipeline_gets_400(client):
    metrics_before = client.read_metrics()
    for prompt, parameters, cause in (
        ("Bag", {"steps": 4}, "made for 3 steps"),
        ("Hat", {}, "must be one of"),
        ("Bag", {"height": 100}, "have to be divisible by"),
        ("Bag", {"num_outputs": 2}, "declares no parameter"),
    ):
        status, response = client.request_generation(prompt, **parameters)
        assert status == 400 and cause in response["error"]["message"]
    assert count_new_requests(client, metrics_before) == {"invalid": 4}


@pytest.mark.parametrize("error", [RuntimeError("fault"), ValueError("fault"), s2fast.BackendError("fault")])
def test_a_server_fault_gets_500(client, monkeypatch, error):
    def raise_error(*args):
        raise error

    metrics_before = client.read_metrics()
    with monkeypatch.context() as patch:
        patch.setattr("diffusers.FlowMatchEulerDiscreteScheduler.set_timesteps", lambda *_, **__: raise_error())
        assert client.request_generation("Bag")[0] == 500
    assert client.request_generation("Bag")[0] == 201
    assert count_new_requests(client, metrics_before) == {"failed": 1, "completed": 1}


@pytest.mark.filterwarnings("ignore::s2fast.S2FastWarning")  # of the step count
def test_a_canceled_request_stops_early_and_does_not_affect_the_next(client):
    expected, metrics_before = client.request_pixels("Bag", seed=1), client.read_metrics()
    path = "/v1/generations/" + client.request_generation("Bag", waits=False, steps=5000, s2_scale=1)[1]["id"]
    while not json.loads(client.send_request(path)[1])["progress"]:
        time.sleep(0.01)
    client.send_request(f"{path}/cancel", {})
    assert np.array_equal(client.request_pixels("Bag", seed=1), expected)
    assert count_new_requests(client, metrics_before) == {"canceled": 1, "completed": 1}
    assert client.read_metrics()["s2fast_steps_total"] - metrics_before["s2fast_steps_total"] < 5000
