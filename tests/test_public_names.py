"""The public names are a promise: none goes missing, and none is added by accident."""

import importlib
import re
from pathlib import Path

import pytest

import ogive as og

CATALOGUE = """
    apl atan bent_identity celu clamped_swiglu derf dyt elu entmax15 exp finer gaussian geglu gelu
    gelu_tanh glu hard_mish hard_shrink hard_sigmoid hard_swish hard_tanh identity inv_softplus
    isrlu isru jump_relu k_sparse laplace layer_norm leaky_relu log_sigmoid log_softmax maxout mish
    poly_norm poly_relu prelu quantize quick_gelu rational reglu relu relu2 relu6 rms_norm selu
    sigmoid silu sin sinc snake snake_beta soft_cap soft_exponential soft_shrink softmax softplus
    softsign sparse_plus sparse_sigmoid sparsemax spike squareplus srelu star_relu step swiglu swish
    tanh tanh_shrink threshold tlu xielu
"""
TOOLS = "Formula TraceError activation gain gated get math moments names normalized plot tailor"
LAYERS = "Activation BiasReluNorm BiasSELUNorm Gated KSparse Maxout Normalized RReLU scale_prior"
NETWORKS = "MLP Residual UnitConv1d UnitConv2d UnitConv3d UnitLinear"
FOR_JAX = "gain_normal gain_orthogonal gain_uniform weight_decay_mask"
FOR_TORCH = "explain gain_normal_ gain_orthogonal_ gain_uniform_ parameter_groups probe swap"
FOR_TORCH += " convert fold"
PUBLIC = {
    "ogive": f"{CATALOGUE} {TOOLS}",
    "ogive.math": """
        abs amax atan ceil clip cos e erf erfc exp expm1 exprel floor inf log log1p log1prel max
        mean min nan ndtr pi precise product_or_zero rarely round sigmoid sign sin sinc softplus
        sqrt stop_gradient straight_through sum tanh where
    """,
    "ogive.torch": f"{LAYERS} {NETWORKS} {FOR_TORCH}",
    "ogive.flax": f"{LAYERS} {NETWORKS} {FOR_JAX}",
    "ogive.linen": f"{LAYERS} {NETWORKS} {FOR_JAX}",
    "ogive.equinox": f"{LAYERS} {NETWORKS} {FOR_JAX}",
}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_module_exports_exactly_its_names_and_documents_them(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == sorted(PUBLIC[name].split())
    assert [each for each in module.__all__ if not getattr(module, each).__doc__] == []
    reference = (Path(__file__).parents[1] / "docs/reference.md").read_text(encoding="utf-8")
    assert set(module.__all__) - set(re.findall(r"`(\w+)[`(]", reference)) == set()


def test_attributes_and_lookup_give_the_same_functions():
    assert og.names() == CATALOGUE.split()
    assert [name for name in og.names() if getattr(og, name) is not og.get(name)] == []
