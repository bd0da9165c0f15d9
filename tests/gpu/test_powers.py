"""The edges of a power in the Triton kernels."""

import numpy as np
import pytest

from tests.engine.test_edges import assert_powers_agree


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_power_follows_the_table_of_ieee_754(gpu, dtype):
    assert_powers_agree(gpu, dtype)
