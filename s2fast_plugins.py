"""The entry points that vllm-omni and SGLang call in each of their processes.

This module is outside the package, so that a server without `S2FAST_SETTINGS` imports neither s2fast nor PyTorch.
"""

import os
from importlib import import_module

SETTINGS_VARIABLE = "S2FAST_SETTINGS"
DEFAULT_SETTINGS = "default"


def register_sglang() -> None:
    # After an `Exception`, SGLang would log it and serve without the plugin.
    _register_plugin("s2fast.integrations.sglang", SystemExit)


def register_vllm_omni() -> None:
    _register_plugin("s2fast.integrations.vllm_omni", RuntimeError)


def _register_plugin(module_name: str, error_class: type[BaseException]) -> None:
    if not (value := os.environ.get(SETTINGS_VARIABLE)):
        return
    try:
        import_module(module_name).install_plugin(None if value == DEFAULT_SETTINGS else value)
    except Exception as error:
        message = f"s2fast cannot start with {SETTINGS_VARIABLE}={value!r}: {error}"
        if isinstance(error, OSError):
            message += f". Set it to the path of a settings file, or to {DEFAULT_SETTINGS!r}."
        raise error_class(message) from error
