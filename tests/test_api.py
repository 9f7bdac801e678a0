"""`compile`, `restore`, `warmup` and `last_run`, with copies, threads and saved pipelines."""

import copy
import gc
import inspect
import pickle
import random
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import diffusers
import numpy as np
import pytest
import torch

import s2fast
from tests.support.oracle import assert_matches_reference, compute_max_relative_error
from tests.support.tiny import PipelineCase, make_case


def test_compile_is_in_place_and_restore_undoes_it():
    case = make_case("sd3")
    stock, attributes = case(), [set(vars(component)) for component in (case.pipe, *case.model.modules())]
    assert s2fast.compile(case.pipe) is case.pipe
    assert isinstance(case.pipe, diffusers.StableDiffusion3Pipeline)
    assert {"prompt", "s2_scale", "s2_seed"} <= set(inspect.signature(type(case.pipe).__call__).parameters)
    assert case.run is None
    assert compute_max_relative_error(case(), stock) > 1e-3
    assert s2fast.restore(s2fast.restore(case.pipe)) is case.pipe
    assert type(case.pipe) is diffusers.StableDiffusion3Pipeline
    assert [set(vars(component)) for component in (case.pipe, *case.model.modules())] == attributes
    assert torch.equal(case(), stock)


def test_compiling_again_replaces_the_options():
    case = make_case("sd3").compile(s2_scale=2.0, masks_per_step=2).compile()
    assert torch.equal(case(), make_case("sd3").compile()())


def test_per_call_options_apply_to_that_call_only():
    case = make_case("wan2.1").compile()
    default = case()
    assert torch.equal(case(s2_scale=0.4, s2_seed=7), make_case("wan2.1").compile(s2_scale=0.4, s2_seed=7)())
    assert torch.equal(case(), default)
    assert (case.run.s2_scale, case.run.s2_seed) == (0.25, 0)


def test_positional_call_arguments_are_supported():
    case = make_case("dit").compile()
    result = case.pipe([0], 2.5, torch.Generator().manual_seed(3), 4, "pt").images
    assert torch.equal(result, assert_matches_reference(case, guidance_scale=2.5))


def test_a_random_seed_is_recorded():
    case = make_case("sd3").compile(s2_seed="random")
    result, seed = case(), case.run.s2_seed
    case()
    assert case.run.s2_seed != seed
    assert torch.equal(case(s2_seed=seed), result)


def test_warmup_and_random_seed_preserve_all_rng_states(backend_config):
    def get_rng_states():
        device = torch.get_device_module(backend_config.device)
        tensors = [
            torch.get_rng_state(),
            generator.get_state(),
            getattr(device, "get_rng_state", torch.get_rng_state)(),
        ]
        return [x.tolist() for x in tensors], random.getstate(), np.random.get_state()[1].tolist()

    case = make_case("sd3", backend_config.device).compile(pool=[(2,), (3,)], **backend_config.options)
    generator = torch.Generator().manual_seed(1)
    before = get_rng_states()
    s2fast.warmup(case.pipe, **case.arguments)
    s2fast.warmup(case.pipe, **case.arguments, generator=[generator])
    assert case.run is None
    case(s2_seed="random", height=16)
    assert get_rng_states() == before


def test_warmup_does_not_run_every_step():
    case, calls = make_case("wan2.1", steps=50).compile(), []
    case.model.register_forward_hook(lambda *_: calls.append(1))
    s2fast.warmup(case.pipe, **case.arguments)
    assert len(calls) == 3


def test_a_sample_does_not_depend_on_its_batch(backend_config):
    case = make_case("sd3", backend_config.device, batch=3, steps=2).compile(**backend_config.options)
    batch_result = case(generator=[torch.Generator().manual_seed(seed) for seed in (1, 2, 3)])
    last_sample = {key: value[2:] for key, value in case.arguments.items() if torch.is_tensor(value)}
    assert compute_max_relative_error(case(**last_sample), batch_result[2:]) < 1e-5


def test_a_sibling_is_stock_even_during_a_compiled_call():
    case = make_case("sd3")
    stock, results = case(), []
    components = case.compile().pipe.components
    siblings = [
        PipelineCase(cls(**components | {"scheduler": copy.deepcopy(components["scheduler"])}), case.arguments)
        for cls in (diffusers.StableDiffusion3Pipeline, type(case.pipe))
    ]

    def call_siblings(*_):
        hook.remove()
        thread = threading.Thread(target=lambda: results.extend(sibling() for sibling in siblings))
        thread.start()
        thread.join()

    hook = case.model.transformer_blocks[4].register_forward_hook(call_siblings)
    assert_matches_reference(case)
    assert [torch.equal(result, stock) for result in results] == [True, True]


def test_concurrent_calls_match_serial_calls_and_have_separate_records(backend_config):
    first = make_case("sd3", backend_config.device, steps=2).compile(pool=[(2,), (4,)], **backend_config.options)
    second = PipelineCase(copy.copy(first.pipe), first.arguments).compile(pool=[(5,)], **backend_config.options)
    jobs = [(case, scale, height) for scale, height in ((0.1, 16), (0.5, 32), (0.9, 16)) for case in (first, second)]

    def run_job(job):
        case, scale, height = job
        return case(s2_scale=scale, height=height), case.run.s2_scale

    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(run_job, jobs))
    for job, (result, scale) in zip(jobs, results, strict=True):
        assert torch.equal(result, run_job(job)[0])
        assert scale == job[1]


@pytest.mark.parametrize("copy_pipeline", [copy.copy, copy.deepcopy, lambda pipe: pickle.loads(pickle.dumps(pipe))])
def test_a_copy_is_compiled_too(copy_pipeline):
    case = make_case("sd3").compile(s2_scale=0.5)
    expected = case()
    assert torch.equal(PipelineCase(copy_pipeline(case.pipe), case.arguments)(), expected)


@pytest.mark.parametrize("compile_first", [True, False])
def test_from_pipe_gives_a_stock_sibling_that_can_be_compiled_too(backend_config, compile_first):
    case = make_case("sd3", backend_config.device, steps=2)
    stock = case()
    if compile_first:
        case.compile(**backend_config.options)()
    sibling = PipelineCase(diffusers.StableDiffusion3Pipeline.from_pipe(case.pipe), case.arguments)
    guided = assert_matches_reference(case.compile(**backend_config.options))
    assert torch.equal(sibling(), stock)
    assert torch.equal(sibling.compile(**backend_config.options)(), guided)
    s2fast.restore(sibling.pipe)
    assert torch.equal(case(), guided)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_cuda_graphs_match_the_reference_on_each_of_two_gpus():
    for device in ("cuda:0", "cuda:1"):
        assert_matches_reference(make_case("sd3", device).compile(cuda_graphs=True))


def test_a_saved_pipeline_is_stock(tmp_path):
    case = make_case("sd3")
    stock = case()
    case.compile().pipe.save_pretrained(tmp_path)
    assert not any("s2fast" in path.read_text() for path in tmp_path.rglob("*.json"))
    absent_components = {name: None for name, component in case.pipe.components.items() if component is None}
    loaded = diffusers.DiffusionPipeline.from_pretrained(tmp_path, **absent_components)
    assert compute_max_relative_error(PipelineCase(loaded, case.arguments)(), stock) < 1e-6


def test_deleting_the_pipeline_frees_the_weights(backend_config):
    case = make_case("sd3", backend_config.device, steps=1).compile(**backend_config.options)
    case(callback_on_step_end=lambda *_: {})
    weights = weakref.ref(case.model.proj_out.weight.untyped_storage())
    del case
    gc.collect()
    assert weights() is None


def test_import_loads_no_optional_backend():
    code = "import sys, s2fast; print({'triton', 'diffusers', 'xformers', 'onnxruntime', 'tensorrt'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
