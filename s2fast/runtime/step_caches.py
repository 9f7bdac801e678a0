"""Detects another library's step cache on a model, and checks that the options are compatible with it."""

from functools import partial

from torch import nn

from s2fast.errors import UnsupportedError
from s2fast.options import ENGINE_BACKENDS, Options
from s2fast.runtime.step_cache_hooks import CACHE_NAMES_BY_MODULE, LOSSLESS_CACHE, StepCache
from s2fast.runtime.transformer import TransformerHandle
from s2fast.utils.module_inspection import get_diffusers_hooks
from s2fast.utils.private_apis import get_missing_api_reason

DBCACHE = "cache-dit's DBCache"
SUPPORTED_CACHES = frozenset((DBCACHE, *CACHE_NAMES_BY_MODULE.values()))


def detect_step_cache(transformer: TransformerHandle, options: Options | None) -> StepCache | None:
    """Return the model's lossy step cache, or None. With `options=None`, no cache is supported.

    An unsupported cache raises `UnsupportedError`, unless `options` drop no blocks. It is then left unpatched.
    """
    names = _get_cache_names(transformer)
    try:
        _validate_caches(transformer, names, options)
    except UnsupportedError:
        if options is None or options.drops_blocks:
            raise
        return None
    if not (lossy_names := [name for name in names if name != LOSSLESS_CACHE]):
        return None
    return StepCache.from_model(" and ".join(lossy_names), transformer.model, transformer.blocks)


def has_step_cache(transformer: TransformerHandle) -> bool:
    """Return whether the model has a known cache, or custom code that may be one."""
    return bool(_get_cache_names(transformer)) or transformer.has_custom_code


def _get_cache_names(transformer: TransformerHandle) -> list[str]:
    return transformer.memoize("step caches", partial(_find_cache_names, transformer.model))


def _find_cache_names(model: nn.Module) -> list[str]:
    names: list[str] = []
    for module in model.modules():
        if (config := vars(module).get("_cache_config")) is not None:
            names.append(CACHE_NAMES_BY_MODULE.get(type(config).__module__, type(config).__name__))
        for hook_name, hook in get_diffusers_hooks(module).items():
            if hook._is_stateful:
                names.append(CACHE_NAMES_BY_MODULE.get(type(hook).__module__, hook_name))
        if vars(module).get("_is_cached"):
            names.append(_get_cache_dit_name(module))
    return list(dict.fromkeys(names))


def _get_cache_dit_name(model: nn.Module) -> str:
    if vars(model).get("_cache_dit_cache_mode") == "v2":  # it wraps each block, where v1 replaces the list
        return f"{DBCACHE} with mode='v2'"
    return "cache-dit's DBPrune" if "Prune" in type(vars(model).get("_context_manager")).__name__ else DBCACHE


def _validate_caches(transformer: TransformerHandle, names: list[str], options: Options | None) -> None:
    # This patch remains after the cache is disabled. On VACE it makes each block pop its control hint from a list.
    forwards = (vars(block).get("forward") for block in transformer.blocks)
    if any(getattr(forward, "__module__", "").startswith("cache_dit.") for forward in forwards):
        raise UnsupportedError(
            f"cache-dit has rewritten the blocks of {transformer.name}, so they cannot be dropped. Load the model "
            "again without that cache, or pass s2_scale=0. step_budget skips steps without a cache."
        )
    for name in names:
        subject = f"{transformer.name} has a step cache ({name})"
        if options is None:
            raise UnsupportedError(f"{subject}, which this command does not support. Disable the cache first.")
        if options.parallel:
            raise UnsupportedError(
                f"{subject}, whose state would differ between the ranks of parallel={options.parallel!r}. "
                "Disable the cache first."
            )
        if name != LOSSLESS_CACHE and options.uses_forecasts:
            raise UnsupportedError(
                f"{subject}, which must be called at every step, but step_budget skips steps. "
                "Disable the cache, or pass step_budget=1."
            )
        if name not in SUPPORTED_CACHES:
            raise UnsupportedError(
                f"{subject}, which would return stale outputs in the sub-network. Disable the cache, or pass "
                "s2_scale=0. step_budget skips steps without a cache."
            )
        if name != LOSSLESS_CACHE and options.backend in ENGINE_BACKENDS:
            raise UnsupportedError(f"{subject}, which backend={options.backend!r} would bypass. Use backend='auto'.")
        if reason := get_missing_api_reason("cache-dit" if name == DBCACHE else "step caches"):
            raise UnsupportedError(f"{subject}, and {reason}. Disable the cache, or pass s2_scale=0.")
