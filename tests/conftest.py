"""Settings for the whole run, and `lib`, the fixture that runs one test body on every library.

    def test_relu(lib):
        assert lib.run(og.relu, np.float32([-1, 2])).tolist() == [0, 2]

`@pytest.mark.needs("autodiff")` leaves out the libraries that lack an ability; see libraries.py.
`@pytest.mark.every_path` adds the targets that plain CPU arrays do not reach.
`@pytest.mark.sampled(k)` runs one in k of a costly test's cases, and `@pytest.mark.slow` none,
unless pytest is given `--all`.
`--one-in=k` thins out a run further, for a slow platform.
`@pytest.mark.kernels` leaves a test out where OGIVE_KERNELS=0.
`pytest -k cuda` selects the runs on a GPU, which exist only where there is one.
"""

import collections
import gc
import os
import tempfile

import pytest

os.environ.setdefault(
    "OMP_WAIT_POLICY", "PASSIVE"
)  # an idle thread must not spin on another's core

import torch

# Set before JAX is imported. An implicit promotion in our code is then an error.
os.environ["JAX_NUMPY_DTYPE_PROMOTION"] = "strict"
os.environ["JAX_NUMPY_RANK_PROMOTION"] = "raise"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # torch shares the GPU
if not torch.cuda.is_available():  # Triton reads this when it is imported; see tests/gpu
    os.environ["TRITON_INTERPRET"] = "1"
for name in {"script", "trace"} - set(dir(torch.jit)):
    setattr(torch.jit, name, lambda *_, **__: pytest.skip("Python 3.15 has no TorchScript"))


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the slow tests, and every case")
    parser.addoption("--one-in", type=int, default=1, metavar="K", help="run one test in K")


def pytest_configure(config):
    config.addinivalue_line("markers", "sampled(k): without --all, one case in k runs")
    config.addinivalue_line("markers", "kernels: it is about kernels, so OGIVE_KERNELS=0 skips it")
    config.addinivalue_line("markers", "slow: it runs only with --all")
    config.addinivalue_line("markers", "needs(*abilities): what `lib` must be able to do")
    config.addinivalue_line("markers", "every_path: `lib` also goes through the other targets")
    # Workers inherit the variable, so they share one cache. Set it yourself to keep a warm one.
    if "OGIVE_CACHE_DIR" not in os.environ:
        cache = tempfile.TemporaryDirectory(prefix="ogive-tests-")
        config.add_cleanup(cache.cleanup)
        os.environ["OGIVE_CACHE_DIR"] = cache.name


def pytest_generate_tests(metafunc):
    if "lib" in metafunc.fixturenames:
        from tests.libraries import available, other_paths

        needs = {need for mark in metafunc.definition.iter_markers("needs") for need in mark.args}
        more = other_paths() if metafunc.definition.get_closest_marker("every_path") else []
        able = [library for library in (*available(), *more) if needs <= library.abilities]
        assert able, f"no library has all of {needs}"
        metafunc.parametrize("lib", able, ids=[library.name for library in able], indirect=True)


def is_turn(counts, group, k):
    """True once in k calls. The place moves, so that libraries and dtypes take turns."""
    block, place = divmod(counts[group], k)
    counts[group] += 1
    return place == block % k


def pytest_collection_modifyitems(config, items):
    counts, kept, left = collections.Counter(), [], []
    for item in items:
        (k,) = item.get_closest_marker("sampled", pytest.mark.sampled(1).mark).args
        is_quick = is_turn(counts, item.function, k) and not item.get_closest_marker("slow")
        is_wanted = is_quick or config.getoption("all")
        is_wanted = is_wanted and is_turn(counts, item.path, config.getoption("one_in"))
        (kept if is_wanted else left).append(item)
        if item.get_closest_marker("kernels") and os.environ.get("OGIVE_KERNELS") == "0":
            item.add_marker(pytest.mark.skip(reason="kernels are off"))
    config.hook.pytest_deselected(items=left)
    items[:] = kept
    gc.freeze()  # or every collection walks through all of the frameworks' modules


@pytest.fixture
def lib(request):
    with request.param.active():
        yield request.param
