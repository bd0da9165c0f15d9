"""Settings for the whole run, and `lib`, the fixture that runs one test body on every library.

    def test_relu(lib):
        assert lib.run(og.relu, np.float32([-1, 2])).tolist() == [0, 2]

`@pytest.mark.needs("autodiff")` leaves out the libraries that lack an ability; see libraries.py.
`@pytest.mark.every_path` adds the targets that plain CPU arrays do not reach.
`pytest -k cuda` selects the runs on a GPU, which exist only where there is one.
"""

import os
import tempfile

import pytest
import torch

# Set before JAX is imported. An implicit promotion in our code is then an error.
os.environ["JAX_NUMPY_DTYPE_PROMOTION"] = "strict"
os.environ["JAX_NUMPY_RANK_PROMOTION"] = "raise"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # torch shares the GPU
if not torch.cuda.is_available():  # Triton reads this when it is imported; see tests/gpu
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_configure(config):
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


@pytest.fixture
def lib(request):
    with request.param.active():
        yield request.param
