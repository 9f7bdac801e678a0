"""The request handling that all servers share."""

import json
import logging

import pytest
import torch

import s2fast
from s2fast.integrations.serving_requests import RequestError, ServerConfig, log_run
from tests.support.tiny import make_case


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("s2_scale", -1),
        ("s2_scale", "1"),
        ("s2_scale", [1, 1e39]),
        ("s2_seed", 0.5),
        ("s2_seed", [1]),
        ("step_budget", 0),
    ],
)
def test_an_invalid_field_is_named(name, value):
    with pytest.raises(RequestError, match=f"{name} must be") as error_info:
        ServerConfig().parse_request({"s2_scale": 1, "s2_seed": 2, name: value})
    assert error_info.value.field_name == name


def test_a_request_overrides_the_file_and_is_logged(tmp_path, caplog):
    case = make_case("sd3", steps=2).compile(s2_scale=2, s2_seed=5, drop_ratio=0.2)
    expected = case(s2_scale=1, guidance_scale=3)
    s2fast.save_settings(case.pipe, tmp_path / "settings.json")
    config = ServerConfig.from_file(tmp_path / "settings.json")
    config.compile_pipeline(s2fast.restore(case.pipe))
    fields = config.parse_request({"s2_scale": 1, "s2_seed": None, "other_field": 1})
    assert fields == {"s2_scale": 1} and config.default_arguments == {"num_inference_steps": 2, "guidance_scale": 3}
    assert torch.equal(case(**config.default_arguments, **fields), expected)
    with caplog.at_level(logging.INFO, "s2fast.requests"):
        log_run(case.run, "id\n%s")
    (message,) = caplog.messages
    record = json.loads(message)
    assert "\n" not in message and (record["request_id"], record["s2_scale"], record["s2_seed"]) == ("id\n%s", 1, 5)


def test_the_mask_order_follows_the_generator_by_default():
    assert ServerConfig.from_file(None).options.s2_seed == "generator"
    with pytest.raises(s2fast.OptionError, match="load_settings"):
        ServerConfig(settings="settings.json")
