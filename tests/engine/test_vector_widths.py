"""The kernels that processors without AVX-512 get, each width in a process of its own."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("bits", [256, 128])
@pytest.mark.sampled(2)
def test_kernels_with_narrower_vectors(bits):
    script = Path(__file__).with_name("narrow_vectors.py")
    result = subprocess.run([sys.executable, script, str(bits)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout == "all checks passed\n"
