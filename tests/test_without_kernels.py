"""A share of the suite with OGIVE_KERNELS=0, which ogive reads once, when it is imported."""

import sys

import numpy as np
import pytest

import ogive as og
from ogive.targets.availability import KERNELS_ARE_ON
from tests.integration import processes
from tests.libraries import available

SHARE = ["tests/catalogue/test_along_axis.py", "tests/catalogue/test_broadcasting.py"]
SHARE += ["tests/catalogue/test_inputs.py", "tests/layers/test_normalized.py"]


@pytest.mark.skipif(KERNELS_ARE_ON, reason="it is a part of the run below")
def test_no_library_plans_a_kernel(monkeypatch):
    for module in "", ".plan", ".call":
        monkeypatch.setitem(sys.modules, f"ogive.targets.cpu{module}", None)
    x = np.float32([-1, 2])
    for library in available():
        np.testing.assert_allclose(library.run(og.softplus, x), np.logaddexp(x, 0), rtol=1e-6)


@pytest.mark.kernels
def test_a_share_of_the_suite():
    options = "-q", "-p", "no:cacheprovider", "--one-in=12"
    processes.run("-m", "pytest", *options, __file__, *SHARE, OGIVE_KERNELS=0)
