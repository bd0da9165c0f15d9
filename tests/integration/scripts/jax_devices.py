"""Sharded JAX programs on four host devices, against the same on one."""

import re

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import ogive as og
from tests.integration.jax_subjects import arrays, assert_close, with_gradients
from tests.integration.subjects import KINDS, SUBJECTS, together

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_platforms", "cpu")

COLLECTIVES = re.compile("all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter")
BY_ROW = KINDS | {name: SUBJECTS[name] for name in ("sparsemax", "k_sparse", "packed")}
WITH_LOOPS = {name: SUBJECTS[name] for name in ("sparsemax", "quadrature")}
BY_CHANNEL = {name: SUBJECTS[name] for name in ("own", "closed_form", "quadrature", "softmax")}


def mesh_of(*types):
    return jax.make_mesh((2, 2), ("data", "model"), axis_types=types)


def placed(mesh, specs):
    return [jax.device_put(a, NamedSharding(mesh, s)) for a, s in zip(arrays(), specs, strict=True)]


def check(functions, mesh, specs, silent):
    """The results are those of one device, and the forward pass of `silent` sends nothing."""
    inputs = placed(mesh, specs)
    got = jax.jit(with_gradients(functions))(*inputs)
    assert_close(got, {name: EXPECTED[name] for name in functions})
    forward = jax.jit(together({name: functions[name] for name in silent})).lower(*inputs).compile()
    assert not COLLECTIVES.findall(forward.as_text())
    for name in silent:
        assert got[name][0].sharding.is_equivalent_to(inputs[0].sharding, 2), name


EXPECTED = jax.jit(with_gradients(BY_ROW | BY_CHANNEL))(*arrays())


rows, channels = (P(("data", "model")), P()), (P("data", "model"), P("model"))
auto, explicit = (
    mesh_of(AxisType.Auto, AxisType.Auto),
    mesh_of(AxisType.Explicit, AxisType.Explicit),
)

check(BY_ROW, auto, rows, BY_ROW)
check(BY_CHANNEL, auto, channels, ["own", "closed_form"])

check(BY_ROW, explicit, rows, BY_ROW)
with jax.set_mesh(explicit):
    check(BY_CHANNEL, explicit, channels, ["own", "closed_form", "quadrature"])
    x, p = placed(explicit, channels)
    assert_close(jax.vmap(SUBJECTS["own"], (0, None))(x, p), EXPECTED["own"][0])
mixed = mesh_of(AxisType.Explicit, AxisType.Auto)
check({"own": SUBJECTS["own"]}, mixed, channels, ["own"])

# With an axis left to the compiler there are no kernels, as on a GPU.
for options in ({}, {"check_vma": False}, {"axis_names": {"data"}}):
    mapped = {
        name: jax.shard_map(f, mesh=auto, in_specs=(P("data"), P()), out_specs=P("data"), **options)
        for name, f in WITH_LOOPS.items()
    }
    check(mapped, auto, (P("data"), P()), mapped)

last = jax.devices()[-1]
y = og.prelu(jax.device_put(arrays()[0], last), alpha=0.5)
assert y.devices() == {last}
np.testing.assert_array_equal(y, jax.nn.leaky_relu(arrays()[0], 0.5))
