"""Keras chooses its backend when it is imported, so the checks are in a script."""

from importlib.util import find_spec

import pytest

from tests.integration.processes import script


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("keras"), reason="Keras is not installed")
def test_a_model_is_saved_and_loaded_on_each_backend_and_between_them(tmp_path):
    settings = {"KERAS_HOME": tmp_path, "JAX_NUMPY_RANK_PROMOTION": "allow"}
    settings["JAX_NUMPY_DTYPE_PROMOTION"] = "standard"
    for backend in ("jax", "torch"):
        script("keras_models", tmp_path / "model.keras", KERAS_BACKEND=backend, **settings)
