"""Every private API that s2fast uses is listed and exists, and "auto" falls back if one is removed."""

import ast
import re
from pathlib import Path

import pytest
import torch

import s2fast
from s2fast.layers import linear
from s2fast.utils.private_apis import PRIVATE_APIS, get_missing_api_reason
from tests.support.oracle import assert_matches_reference, compute_max_relative_error
from tests.support.tiny import make_case

# These start with an underscore, but are not private APIs of a third-party package.
EXEMPT_NAMES = {
    *("_C", "_preset_names", "_s2fast", "_s2fast_extras", "_s2fast_stock"),  # s2fast's
    *("_current_frames", "_getframe", "_make", "_replace"),  # the standard library's
    *("_cache_dit_cache_mode", "_cache_forward_marker", "_is_patched"),  # optional markers of some cache-dit releases
    "_pretrained_model_name_or_path",  # optional: without it, a settings file has no name for a modular pipeline
    *("_ATEN_OP_TABLE", "_TORCH_FN_TABLE"),  # optional: only some torchao classes have these tables
    "_class_name",  # a key in diffusers' files
    *("_as", "_flash", "_flash_3", "_like", "_mod", "_native", "_per_prompt", "_seconds"),  # fragments of names
    "_provided",  # the suffix of a public field of vllm-omni
    "_POOL_HANDLE",  # a type annotation
}


@pytest.fixture
def remove_api(monkeypatch, clear_kernel_caches):
    """Return a function that makes a feature depend on an API that does not exist."""

    def add_missing_api(feature):
        monkeypatch.setitem(PRIVATE_APIS, feature, [*PRIVATE_APIS[feature], "torch:_removed"])
        get_missing_api_reason.cache_clear()

    yield add_missing_api
    monkeypatch.undo()
    get_missing_api_reason.cache_clear()


# In tests/servers, each plugin checks its server's APIs.
@pytest.mark.parametrize("feature", [name for name in PRIVATE_APIS if name not in ("SGLang", "vllm-omni")])
def test_the_installed_releases_have_every_listed_api(feature):
    if feature == "graphs" and not torch.backends.cuda.is_built():
        pytest.skip("needs a CUDA build")
    if feature == "cache-dit":
        pytest.importorskip("cache_dit")
    assert get_missing_api_reason(feature) is None


def test_instance_attributes_are_detected_although_module_init_is_patched(monkeypatch):
    """Dynamo replaces `Module.__init__` permanently."""
    monkeypatch.setattr(torch.nn.Module, "__init__", lambda self: None)
    assert get_missing_api_reason.__wrapped__("interception") is None


def test_every_private_name_in_the_source_is_listed():
    listed = {segment for names in PRIVATE_APIS.values() for name in names for segment in re.split(r"[:.>|]", name)}
    for path in Path(s2fast.__file__).parent.rglob("*.py"):
        used, defined = set(), set()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "super()"):
                used.add(node.attr)
            elif isinstance(node, ast.ImportFrom):
                used.update((node.module or "").split("."), (alias.name for alias in node.names))
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                used.add(node.value)
            elif isinstance(node, ast.FunctionDef):
                defined.add(node.name)
        private_names = {name for name in used - defined if re.fullmatch(r"_[A-Za-z]\w*", name)}
        assert private_names <= listed | EXEMPT_NAMES, path


@pytest.mark.parametrize("name", ["torch:_removed", "torch._removed:x", "torch.nn.modules.module>_removed"])
def test_the_reason_names_only_the_missing_api(name, monkeypatch):
    monkeypatch.setitem(PRIVATE_APIS, "test feature", ["torch.nn:Module._call_impl", name])
    reason = get_missing_api_reason.__wrapped__("test feature")
    assert "_removed" in reason and "_call_impl" not in reason


@pytest.mark.parametrize(
    ("feature", "backend", "uses_graphs"),
    [("forward overrides", "stock", False), ("graphs", "fused", False), ("direct ops", "fused", True)],
)
def test_auto_falls_back_if_an_api_is_missing(graph_config, remove_api, feature, backend, uses_graphs):
    remove_api(feature)
    assert_matches_reference(case := make_case("sd3", graph_config.device, steps=1).compile())
    assert (case.run.backend, case.run.cuda_graphs) == (backend, uses_graphs)
    assert uses_graphs or any("torch._removed" in note for note in case.run.notes)


def test_gelu_runs_separately_if_the_epilogue_api_is_missing(remove_api, force_kernel_rule, monkeypatch):
    remove_api("cpu epilogue")
    force_kernel_rule(has_gelu_epilogue=True)
    monkeypatch.delattr(linear, "_run_gelu_epilogue")
    x = torch.linspace(-3, 3, 64).view(8, 8)
    actual = linear.compute_linear(torch.eye(8), None, x, gelu=True)
    assert compute_max_relative_error(actual, torch.nn.functional.gelu(x, approximate="tanh")) < 1e-5


def test_a_missing_api_without_a_fallback_raises_an_error_that_names_it(remove_api):
    remove_api("interception")
    remove_api("serve")
    for entry_point in (make_case("sd3").compile, lambda: s2fast.serve(["model"])):
        with pytest.raises(s2fast.UnsupportedError, match=r"torch\._removed"):
            entry_point()
