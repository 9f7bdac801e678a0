"""The private APIs of other packages that s2fast uses, by feature, and a check that they still exist."""

import inspect
import pkgutil
import re
from functools import cache

_NN_MODULE = "torch.nn.modules.module"
_ATTENTION_DISPATCH = "diffusers.models.attention_dispatch"
_CACHE_ADAPTER = "cache_dit.caching.cache_adapters.cache_adapter"
_SGLANG_RUNTIME = "sglang.multimodal_gen.runtime"
_OMNI_ADAPTER = "vllm_omni.diffusion.models.diffusers_adapter.pipeline_diffusers_adapter"


def _add_prefix(prefix: str, names: str) -> list[str]:
    return [prefix + name for name in names.split()]


# "module:name" is resolved by importing it. "module>name" is an instance attribute, which is searched for in the
# source of the module. "a|b" is either attribute.
PRIVATE_APIS = {
    "interception": [
        *_add_prefix(f"{_NN_MODULE}:", "Module._call_impl _global_forward_hooks _global_forward_pre_hooks"),
        *_add_prefix(
            f"{_NN_MODULE}>", "_compiled_call_impl _modules _parameters _buffers _forward_hooks _forward_pre_hooks"
        ),
        *_add_prefix(f"{_NN_MODULE}>", "_forward_hooks_with_kwargs _forward_pre_hooks_with_kwargs"),
        *_add_prefix("torch.utils._pytree:", "tree_flatten tree_leaves tree_map tree_map_only tree_unflatten"),
        *_add_prefix("torch._dynamo.eval_frame>", "_orig_mod _torchdynamo_orig_callable"),
        *_add_prefix("torch:Tensor.", "_version _base"),
        *_add_prefix("torch._C:", "DisableTorchFunction _len_torch_function_stack"),
        "diffusers.hooks.hooks>_diffusers_hook",
        "diffusers.hooks:ModelHook._is_stateful",
        "diffusers.models.cache_utils:CacheMixin._cache_config",
        "diffusers:DiffusionPipeline._execution_device",
        "diffusers.pipelines.pipeline_utils>_hf_hook",
    ],
    "img2img": ["diffusers.pipelines.stable_diffusion_3.pipeline_stable_diffusion_3_img2img>_num_timesteps"],
    "forward overrides": [
        *_add_prefix("torch._C:", "_len_torch_function_stack _nn.scaled_dot_product_attention"),
        "torch.nn:Conv2d._conv_forward",
        *_add_prefix(
            f"{_ATTENTION_DISPATCH}:_AttentionBackendRegistry.", "get_active_backend _active_backend _backends"
        ),
        *_add_prefix("diffusers.models.attention>", "_attention_backend _chunk_size"),
        "diffusers:ModelMixin._parallel_config",
    ],
    "modes": [
        *_add_prefix("torch._C:", "_len_torch_function_stack _get_function_stack_at"),
        *_add_prefix("torch._C:", "_len_torch_dispatch_stack _get_dispatch_stack_at"),
    ],
    "dict versions": ["torch._C:_dynamo.guards.dict_version"],
    "tensor guards": ["torch._C:_dynamo.guards.TensorGuards"],
    "direct ops": ["torch._C:_len_torch_dispatch_stack", "torch.autograd:_profiler_enabled"],
    "graphs": [
        "torch._C:_get_sdp_priority_order",
        *_add_prefix("torch._C:", "_cuda_endAllocateToPool _cuda_releasePool _cuda_clearCublasWorkspaces"),
    ],
    "adapters": ["peft.tuners.tuners_utils>_active_adapter", "diffusers.loaders.peft>_hf_peft_config_loaded"],
    "lock": ["diffusers.loaders.lora_base:LoraBaseMixin._lora_loadable_modules"],
    "last_run in a task": ["asyncio.futures>_callbacks", "concurrent.futures._base>_done_callbacks"],
    "cuda epilogue": ["torch:_addmm_activation"],
    "cpu epilogue": ["torch:ops.mkldnn._linear_pointwise"],
    "int8": _add_prefix("torch:ops.onednn.", "qlinear_prepack qlinear_pointwise"),
    "8-bit GEMMs": _add_prefix("torch:", "_scaled_mm _int_mm _foreach_copy_"),
    "cuDNN": ["torch:ops.aten._scaled_dot_product_cudnn_attention"],
    "attention backends": [
        f"{_ATTENTION_DISPATCH}:_check_attention_backend_requirements",
        f"{_ATTENTION_DISPATCH}:_maybe_download_kernel_for_backend",
    ],
    "compiled transformers": _add_prefix("torch._dynamo.eval_frame:", "_stance DynamoStance"),
    "compiled blocks": [
        *_add_prefix(
            "torch._dynamo:", "config.recompile_limit config.accumulated_recompile_limit exc.TorchDynamoException"
        ),
        *("torch._inductor.config:freezing", "torch._inductor.compile_fx:compile_fx", "torch._subclasses:FakeTensor"),
    ],
    "step caches": _add_prefix(
        "diffusers.hooks.hooks>", "fn_ref original_forward pre_forward post_forward _context|_current_context"
    ),
    "cache-dit": _add_prefix(f"{_CACHE_ADAPTER}>", "_is_cached _context_manager _forward_pattern _original_call mock"),
    "guiders": _add_prefix("diffusers.guiders.guider_utils>", "_identifier_key _input_predictions _enabled"),
    "context parallelism": ["diffusers:ContextParallelConfig._flattened_mesh"],
    "engines": ["torch.onnx._internal.exporter._registration:ONNXRegistry", "torch._ops:OpOverload"],
    "quick traces": ["torch._dynamo:config.fake_tensor_cache_enabled"],
    "command line": ["diffusers.utils.import_utils>_backends"],
    "serve": [
        "diffusers.commands.serve:_resolve_pipeline",
        *(f"diffusers.commands.serve.backends:{name}" for name in ("_load_pipeline", "DiffusersBackend.generate")),
        *(f"diffusers.commands.serve.manifest:{name}" for name in ("load_manifest", "Manifest.resolve", "GMSError")),
        "diffusers.commands.serve.scheduler:GenerationJob.cancel_requested",
        "diffusers.commands.serve.app:create_app",
    ],
    "SGLang": [
        f"{_SGLANG_RUNTIME}.pipelines_core:build_pipeline",
        f"{_SGLANG_RUNTIME}.managers.scheduler:Scheduler._try_merge_generation_reqs",
        *_add_prefix(
            f"{_SGLANG_RUNTIME}.pipelines.diffusers_pipeline:DiffusersExecutionStage.",
            "forward _build_pipeline_kwargs _filter_pipeline_kwargs",
        ),
    ],
    "vllm-omni": _add_prefix(f"{_OMNI_ADAPTER}>", "_pipeline _accept_call_kwargs _build_call_kwargs"),
    "bench": [
        *("torch._dynamo:config", "torch._inductor:config", "diffusers:ModelMixin._keep_in_fp32_modules"),
        "torch:ops.aten._scaled_dot_product_flash_attention_for_cpu",
    ],
}


@cache
def get_missing_api_reason(feature: str) -> str | None:
    """Return a clause that names the APIs in `PRIVATE_APIS[feature]` that are missing, or None if all exist."""
    missing = [name.replace(":", ".").replace(">", "'s ") for name in PRIVATE_APIS[feature] if not _is_available(name)]
    return f"the installed release no longer has {', '.join(missing)}" if missing else None


def _is_available(name: str) -> bool:
    path, _, attribute = name.partition(">")
    try:
        resolved = pkgutil.resolve_name(path)
        return not attribute or bool(re.search(rf"\b(?:{attribute})\b", inspect.getsource(resolved)))
    except (ImportError, AttributeError):
        return False
    except OSError:  # a frozen application has no source files
        return True
