"""The disk cache, and the key under which a block's graph is stored in it."""

import multiprocessing
import shutil
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from s2fast.blocks.fused.models import get_fused_block_spec
from s2fast.engines import block_graph
from s2fast.engines.disk_cache import get_cache_directory, load_or_build
from tests.blocks.tiny_models import build_sd3, prepare_model, record_first_block_call


@pytest.fixture(autouse=True)
def _isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("S2FAST_CACHE", str(tmp_path / "cache"))


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no XDG_CACHE_HOME")
def test_directory_is_the_user_cache_unless_overridden(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user"))
    assert get_cache_directory() == tmp_path / "cache"
    monkeypatch.delenv("S2FAST_CACHE")
    assert get_cache_directory() == tmp_path / "user" / "s2fast"


@pytest.mark.parametrize("corruption", ["truncated", "empty", "modified", "other-key", "unloadable"])
def test_invalid_entry_is_rebuilt_and_corrupt_content_is_never_loaded(corruption):
    load_or_build(b"other key", lambda: b"other engine", bytes)
    (other_path,) = get_cache_directory().glob("*.bin")
    load_or_build(b"key", lambda: b"old engine", bytes)
    (path,) = set(get_cache_directory().glob("*.bin")) - {other_path}
    data, loaded_contents = path.read_bytes(), set()
    corrupt_data = {
        "truncated": data[:-1],
        "empty": b"",
        "modified": data[:-1] + b"!",
        "other-key": other_path.read_bytes(),
        "unloadable": data,
    }
    path.write_bytes(corrupt_data[corruption])

    def load_new_content(content):
        loaded_contents.add(content)
        return content if content == b"new" else None

    assert load_or_build(b"key", lambda: b"new", load_new_content) == b"new"
    assert loaded_contents == ({b"new", b"old engine"} if corruption == "unloadable" else {b"new"})
    assert load_or_build(b"key", None, bytes) == b"new"


def build_slow_entry(process_index):
    """Return the index of the process whose content is in the cache, as a byte."""
    return load_or_build(b"key", lambda: time.sleep(0.3) or bytes([process_index]) * 10**6, bytes)[:1]


def test_concurrent_processes_build_an_entry_once():
    with ProcessPoolExecutor(3, multiprocessing.get_context("fork")) as executor:
        assert len(set(executor.map(build_slow_entry, range(3)))) == 1


def test_unwritable_directory_only_logs_a_warning(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("S2FAST_CACHE", str(tmp_path / "file"))
    assert load_or_build(b"key", lambda: b"engine", bytes) == b"engine"
    assert "S2FAST_CACHE" in caplog.text


@torch.no_grad()
def test_graph_is_traced_again_after_a_change_to_any_traced_source_file(tmp_path, monkeypatch):
    pytest.importorskip("onnxscript")
    package_directory = tmp_path / "s2fast"
    shutil.copytree(block_graph.PACKAGE_DIRECTORY, package_directory, ignore=shutil.ignore_patterns("*.pyc", "weights"))
    monkeypatch.setattr(block_graph, "PACKAGE_DIRECTORY", package_directory)
    traces = []
    monkeypatch.setattr(
        block_graph, "trace_to_onnx", lambda *args: traces.append(args) or SimpleNamespace(serialized=b"")
    )
    block, arguments = record_first_block_call(*prepare_model(build_sd3))
    spec = get_fused_block_spec(block)
    bindings = block_graph.GraphBindings.from_arguments(block, spec, arguments)

    def count_new_traces():
        traces.clear()
        block_graph._get_code_version.cache_clear()  # as in a new process
        block_graph.export_block_graph(block, spec, bindings, block_graph.compute_standard_attention)
        return len(traces)

    assert [count_new_traces(), count_new_traces()] == [1, 0]
    paths = [
        path for name in ("blocks", "layers", "ops", "engines") for path in (package_directory / name).rglob("*.py")
    ]
    assert package_directory / "blocks/fused/models/sd3.py" in paths
    for path in paths:
        path.write_bytes(path.read_bytes() + b"# modified\n")
        assert count_new_traces() == 1, path
