"""Run as a script by test_vector_widths.py: checks kernels built for vectors of argv[1] bits."""

import sys

import ml_dtypes
import numpy as np
from scipy import special

import ogive as og
from ogive import frameworks
from ogive.graph import ops
from ogive.graph.node import var
from ogive.graph.program import ProgramFamily, program
from ogive.targets import handover
from ogive.targets.cpu import jit, runtime
from ogive.targets.cpu.call import Call
from ogive.targets.geometry import dense

OLDER_PROCESSORS = {256: "x86-64-v3", 128: "x86-64-v2"}  # the last has no fused multiply-add


def check_functions(dtype):
    info = np.finfo(dtype)
    tolerance = {"rtol": 8 * info.eps, "atol": 2 * info.smallest_subnormal}
    edges = [0, np.inf, -np.inf, np.nan]
    # From where e^x is subnormal to where it overflows, and logarithms of the whole range.
    powers = np.linspace(np.log(info.smallest_subnormal) - 2, np.log(info.max) + 1, 1001)
    for f, exact, points in [
        (og.exp, np.exp, powers),
        (og.math.log, np.log, np.exp(powers)),
        (og.sin, np.sin, np.geomspace(1e-3, 1e9, 101)),
    ]:
        x = np.append(points, edges).astype(dtype)
        np.testing.assert_allclose(f(x), exact(x.astype(np.float64)).astype(dtype), **tolerance)


def check_layouts(rng):
    x = rng.standard_normal((37, 46), np.float32)
    for view in (x, x[:, ::2], x[::-1, ::-1], x.astype(np.float16), x.astype(ml_dtypes.bfloat16)):
        rounded = (view.astype(np.float32) * np.float32(0.3)).astype(view.dtype)
        got = og.prelu(view, alpha=0.3)
        assert got.tobytes() == np.where(view > 0, view, rounded).tobytes(), view.dtype
    for axis in (0, 1):
        np.testing.assert_allclose(og.softmax(x, axis), special.softmax(x, axis), rtol=3e-6)
    np.testing.assert_array_equal(og.maxout(x, 2), x.reshape(37, 23, 2).max(-1))
    np.testing.assert_array_equal(og.k_sparse(x, 5), x * (x >= np.sort(x)[:, -5, None]))


def check_float16():
    """Every float16 in, and every tie between two of them out, with its float32 neighbours."""
    every = np.arange(2**16, dtype=np.uint16).view(np.float16)
    times = og.activation(lambda x, factor=1.0: x * factor)
    wide = every.astype(np.float32)
    np.testing.assert_array_equal(times(np.ones_like(wide), every), wide)
    ties = np.append((wide[:-1] + wide[1:]) / 2, np.float32([65520, 1e-40, 1e30, -0.0]))
    for exact in ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf):
        got, is_number = times(np.ones(len(exact), np.float16), exact), exact == exact
        assert got[is_number].tobytes() == exact[is_number].astype(np.float16).tobytes()
        assert np.isnan(got[~is_number]).all()


def check_sums(rng):
    x = rng.integers(-4, 5, (131, 37)).astype(np.float32)
    backward = ProgramFamily(
        "in alpha", lambda _: og.prelu._family.program(("alpha",)).vjp((False, True))
    )
    for axis in (0, 1):
        expected = np.minimum(x, 0).sum(axis, keepdims=True)
        (got,) = frameworks.call(backward, (), [x, np.ones_like(expected), np.ones_like(x)])
        np.testing.assert_array_equal(got, expected)


def check_sums_over_rows(rng):
    x = rng.integers(-4, 5, (131, 37)).astype(np.float32)
    weighted = program(2, [var(1) * (var(0) - ops.row_sum(var(0)))])
    backward = ProgramFamily("in the weight", lambda _: weighted.vjp((False, True)))
    expected = (x * (x - x.sum(1, keepdims=True))).sum(0)
    for view in (x, np.asfortranarray(x)):
        (got,) = frameworks.call(backward, (), [view, np.ones_like(expected), view])
        np.testing.assert_array_equal(got, expected)


def check_packing(rng):
    """A vector of two lanes would fill only half a byte."""
    x, cotangent, y, gradient = rng.standard_normal((4, handover.LEAST_ELEMENTS + 7))
    layout = dense("float64", x.shape, [0])
    split = handover.choose(og.hard_tanh._family.program(()), (True,), [layout])
    forward = Call(split.forward, [layout])
    kept, team = np.empty(forward.plan.outputs[1].shape, np.uint8), runtime.own_team(1)
    forward.run([each.ctypes.data for each in (x, y, kept)], team)
    backward = Call(split.backward, [layout, *forward.plan.outputs])
    backward.run([0, *(each.ctypes.data for each in (cotangent, kept, gradient))], team)
    assert np.array_equal(gradient, np.where(abs(x) < 1, cotangent, 0))


def check_quadrature():
    """E[z Φ(z)] = 1 / (2√π)."""
    np.testing.assert_allclose(
        og.moments(og.gelu, np.zeros(3))[0], 0.5 / np.sqrt(np.pi), rtol=1e-10
    )


if __name__ == "__main__":
    og.relu(np.ones(1))  # loads the driver, which is the same at every width
    jit.VECTOR_BITS = int(sys.argv[1])
    if jit.FEATURES.get("avx2"):  # then this processor also runs the older ones' instructions
        jit._PROCESSOR = (jit._PROCESSOR[0], OLDER_PROCESSORS[jit.VECTOR_BITS], "")
    jit.CONVERTS_FLOAT16 = jit.CONVERTS_FLOAT16 and jit.VECTOR_BITS > 128
    sources, build = [], jit._compile
    jit._compile = lambda f, n: sources.append(f()[0]) or build(f, n)
    np.seterr(all="ignore")
    check_functions(np.float32)
    check_functions(np.float64)
    check_layouts(np.random.default_rng(0))
    check_float16()
    check_sums(np.random.default_rng(0))
    check_sums_over_rows(np.random.default_rng(0))
    check_packing(np.random.default_rng(0))
    check_quadrature()
    assert not any("avx512." in text for text in sources)
    assert jit.CONVERTS_FLOAT16 or not any("half" in text for text in sources)
    print("all checks passed")
