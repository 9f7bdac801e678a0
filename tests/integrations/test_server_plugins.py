"""The entry points of the plugins, without a server. tests/servers has the tests with one."""

import json
import os
import subprocess
import sys

import pytest

import s2fast
import s2fast_plugins

pytest.importorskip("fastapi")
from s2fast.integrations.server_plugins import load_plugin_config


def test_without_the_variable_the_entry_points_import_nothing():
    code = (
        "import sys, s2fast_plugins as plugins; plugins.register_sglang(); plugins.register_vllm_omni();"
        "print(*sys.modules.keys() & {'s2fast', 'torch'})"
    )
    environment = os.environ | {"S2FAST_SETTINGS": "", "PYTHONPATH": os.path.dirname(s2fast_plugins.__file__)}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).strip() == ""


@pytest.mark.parametrize(
    ("register", "module_name", "error_class"),
    [
        (s2fast_plugins.register_sglang, "sglang", SystemExit),  # SGLang would serve on after an `Exception`
        (s2fast_plugins.register_vllm_omni, "vllm_omni", RuntimeError),
    ],
)
def test_a_plugin_that_cannot_load_stops_the_server(register, module_name, error_class, monkeypatch):
    monkeypatch.setenv("S2FAST_SETTINGS", "default")
    monkeypatch.setitem(sys.modules, f"s2fast.integrations.{module_name}", None)
    with pytest.raises(error_class, match="cannot start with S2FAST_SETTINGS='default'"):
        register()


@pytest.mark.parametrize("server_name", ["SGLang", "vllm-omni"])
def test_a_release_without_a_patched_function_is_rejected(server_name):
    with pytest.raises(s2fast.UnsupportedError, match=f"cannot run in {server_name}"):
        load_plugin_config(server_name, None)


def test_parallel_is_rejected(tmp_path):
    content = {"type": "s2fast settings", "format": 1, "options": {"parallel": "branches"}}
    (path := tmp_path / "settings.json").write_text(json.dumps(content))
    with pytest.raises(s2fast.OptionError, match="Remove parallel"):
        load_plugin_config("SGLang", str(path))
