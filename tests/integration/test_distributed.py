"""Several processes or devices. The checks are in the scripts, which need a fresh interpreter."""

import pytest

from tests.integration.processes import script


@pytest.mark.slow
def test_ddp_fsdp2_and_dtensor(tmp_path):
    script("torch_ranks", tmp_path / "store", OMP_NUM_THREADS=1, CUDA_VISIBLE_DEVICES="")


@pytest.mark.slow
def test_jax_sharding():
    script("jax_devices")
