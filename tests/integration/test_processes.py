"""Other processes, and other threads."""

import copy
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import ogive as og
import ogive.torch as ogt
from tests.integration.processes import run, script
from tests.integration.torch_subjects import network, step, tensors


@pytest.mark.skipif(os.name != "posix", reason="needs fork")
@pytest.mark.slow
def test_forks_and_dataloader_workers():
    script("torch_workers", OMP_NUM_THREADS=2)


@pytest.mark.slow
def test_a_fresh_process_compiles_its_first_call_and_loads_pickles(tmp_path):
    local = og.activation(derivative=lambda x: 1 / (1 + x * x))(lambda x, gain=2.0: gain * (x > 0))
    things = [
        *(og.gelu, og.swiglu, og.sparsemax, og.math.erf, og.snake.derivative("alpha")),
        *(local, og.gated(local), og.normalized(local), ogt.Activation(local, 6, learn=True)),
        *(network(), torch.fx.symbolic_trace(lambda x: local(x))),
    ]
    x = tensors()[0]
    results = [(f, x, y := f(x), *torch.autograd.grad(y, x, y)) for f in things]
    torch.save(results, tmp_path / "saved.pt")
    script("first_call", tmp_path / "saved.pt")


def test_a_program_may_pause_the_garbage_collector(tmp_path):
    paused = "import gc, numpy, ogive; gc.disable(); y = ogive.relu(numpy.ones(999)); gc.collect()"
    assert run("-c", f"{paused}; print(y.sum())", OGIVE_CACHE_DIR=tmp_path) == "999.0\n"


def test_deepcopy_and_state_dict():
    model, x = network(), tensors()[0]
    copied, reloaded = copy.deepcopy(model), network()
    with torch.no_grad():
        for parameter in copied.parameters():
            parameter.add_(0.25)
    reloaded.load_state_dict(copied.state_dict())
    assert_close(step(reloaded, x), step(copied, x), rtol=0, atol=0)
    assert_close(step(model, x), step(network(), x), rtol=0, atol=0)


def test_threads_trace_compile_and_run_at_once():
    together = threading.Barrier(4)

    def work(index):
        slope = 0.375 + index % 2
        x = torch.linspace(-4, 4, 2**18).roll(index).requires_grad_()
        together.wait()
        f = og.activation(lambda x: x if x > 0 else slope * x)
        expected = torch.where(x > 0, 1, slope)
        for _ in range(5):
            y = f(x)
            assert torch.equal(y, expected * x)
            assert torch.equal(torch.autograd.grad(y.sum(), x)[0], expected)
            assert np.array_equal(f(x.detach().numpy()), y.detach().numpy())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_results_do_not_depend_on_the_thread_count_which_we_never_change():
    layer, before, results = ogt.BiasSELUNorm(6), torch.get_num_threads(), []
    x = tensors(2**17)[0]
    try:
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            results.append(step(lambda x: layer(x)[:4096], x, layer.parameters()))
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


def test_no_other_thread_works_where_one_is_asked_for():
    code = """if True:
        import time, numpy as np, ogive as og
        x = np.ones(2**22, np.float32)
        og.gelu(x)
        own, total = time.thread_time(), time.process_time()
        for _ in range(20):
            og.gelu(x)
        print((time.thread_time() - own) / (time.process_time() - total))
    """
    assert float(run("-c", code, OMP_NUM_THREADS=1, OPENBLAS_NUM_THREADS=1)) > 0.95
