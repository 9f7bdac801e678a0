"""Fault injection for file writes."""

import builtins
import io
import os
from pathlib import Path


def call_before_each_write(monkeypatch, callback):
    """Call `callback` before each rename, `fsync`, new directory, and file that is opened for writing in `outputs`."""

    def patch_function(module, name, is_write=lambda *_, **__: True):
        original = getattr(module, name)

        def call_original(*args, **kwargs):
            if is_write(*args, **kwargs):
                callback()
            return original(*args, **kwargs)

        monkeypatch.setattr(module, name, call_original)

    def is_output_write(file, mode="r", *_, **__):
        return mode in ("w", "wb", "w+b") and not Path(file).is_dir() and "outputs" in str(file)

    patch_function(io, "open", is_output_write)
    patch_function(builtins, "open", is_output_write)
    patch_function(os, "mkdir", lambda path, *_: not os.path.exists(path))
    patch_function(os, "replace")
    patch_function(os, "fsync")
