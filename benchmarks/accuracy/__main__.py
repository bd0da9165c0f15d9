"""Print the accuracy table: the worst error of ogive, torch and jax.nn against mpmath."""

import argparse
import math

import jax
import numpy as np
import torch

import ogive as og

from . import contract, norms, peers
from .definitions import CATALOGUE, NORMS, clamped_swiglu

KINKS = [0, 0.5, 1, 3, 6]  # left out with their neighbours, as conventions differ there
# A unit of two inputs is measured in its gate.
DEFINITIONS = CATALOGUE | {"clamped_swiglu": lambda x: clamped_swiglu(x, 0.5)}
NAMES = sorted(DEFINITIONS | NORMS)


def worst(exact, results):
    """The smallest K that each of the value and its derivatives would need."""
    return [exact.errors(got, ("x",) * order).max() for order, got in enumerate(results)]


def measure(name, dtype, count):
    """The worst errors of ogive over its three libraries, and of each peer with the function."""
    if name in NORMS:
        return measure_norm(name, dtype, count // 50)
    f, x = og.get(name), contract.inputs(dtype, count)
    f = f if f.is_unary else og.activation(lambda x: og.get(name)(x, 0.5))
    x = x[~np.isclose(abs(x)[:, None], KINKS, rtol=1e-6, atol=0).any(1)]
    lists = {key: value for key, value in f.defaults.items() if isinstance(value, tuple)}
    exact = contract.exact(DEFINITIONS[name], x, lists, in_params=bool(lists))
    ours = [
        [f(x), f.derivative()(x), f.derivative().derivative()(x)],
        peers.torch_derivatives(f, x),
        peers.jax_derivatives(f, x),
    ]
    errors = {"ogive": np.max([worst(exact, results) for results in ours], axis=0)}
    if name in peers.TORCH:
        errors["torch"] = worst(exact, peers.torch_derivatives(peers.TORCH[name], x))
    if name in peers.JAX:
        errors["jax.nn"] = worst(exact, peers.jax_derivatives(peers.JAX[name], x))
    return errors


def measure_norm(name, dtype, count):
    f, x = og.get(name), norms.rows(dtype, count)
    exact = norms.Exact(name, x)

    def errors(results):
        return [exact.worst(got, order) for order, got in enumerate(results)]

    ours = [peers.torch_row_derivatives(f, x), peers.jax_row_derivatives(f, x)]
    found = {"ogive": np.max([errors(each) for each in (*ours, [f(x)[:, :1], *ours[0][1:]])], 0)}
    if name in peers.TORCH_NORMS:
        found["torch"] = errors(peers.torch_row_derivatives(peers.TORCH_NORMS[name], x))
    if name in peers.JAX_NORMS:
        found["jax.nn"] = errors(peers.jax_row_derivatives(peers.JAX_NORMS[name], x))
    return found


def cell(errors):
    def shown(error, allowed):
        if error <= allowed:
            return f"{error:.1f}"
        return (
            "**∞**"
            if math.isinf(error)
            else f"**{error:.0e}**".replace("e+0", "e").replace("e+", "e")
        )

    return " / ".join(map(shown, errors, contract.K))


def tally(rows, library):
    results = [row[library] for row in rows if library in row]
    good = sum(all(map(np.less_equal, errors, contract.K)) for errors in results)
    return f"{good} of {len(results)}"


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, help="by default, all")
    parser.add_argument("--points", type=int, default=3000, help="inputs for each function")
    parser.add_argument("--peers-in-float64", action="store_true", help="instead of float32")
    options = parser.parse_args(arguments)
    if unknown := sorted(set(options.names) - set(NAMES)):
        parser.error(f"{', '.join(unknown)}: choose from {', '.join(NAMES)}")

    theirs = "float64" if options.peers_in_float64 else "float32"
    columns = [("ogive", "float32"), ("ogive", "float64"), ("torch", theirs), ("jax.nn", theirs)]
    print(f"torch {torch.__version__}, jax {jax.__version__}; value / first / second derivative\n")
    print("| function |", " | ".join(", ".join(column) for column in columns), "|")
    print("| --- " * (1 + len(columns)) + "|")
    rows = {"float32": [], "float64": []}
    for name in options.names:
        for dtype, measured in rows.items():
            measured.append(measure(name, np.dtype(dtype), options.points))
        cells = (cell(rows[dtype][-1].get(library, [])) for library, dtype in columns)
        print(f"| `{name}` |", " | ".join(cells), "|", flush=True)
    tallies = (tally(rows[dtype], library) for library, dtype in columns)
    print("| **within the contract** |", " | ".join(tallies), "|")


if __name__ == "__main__":
    main()
