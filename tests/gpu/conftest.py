"""`gpu` runs a test on the Triton kernels: on a GPU if there is one, else in the interpreter."""

import pytest
import torch

from ogive.targets.availability import KERNELS_ARE_ON
from tests.gpu.interpreter import interpreted
from tests.libraries import Torch


@pytest.fixture(params=["cuda" if torch.cuda.is_available() else "interpreter"])
def gpu(request):
    pytest.importorskip("triton", reason="Triton exists only for Linux")
    if not KERNELS_ARE_ON:
        pytest.skip("kernels are off")
    if request.param == "cuda":
        yield Torch("cuda", "cuda")
    else:
        with interpreted():
            yield Torch("interpreter", "cpu")
