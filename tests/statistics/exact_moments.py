"""Gaussian moments by mpmath quadrature of the textbook definitions, stored in exact_moments.csv.

`python -m tests.statistics.exact_moments` writes the file again, in a few minutes. Given some
names, it computes only their rows.
"""

import csv
import functools
import itertools
import sys
from pathlib import Path

import mpmath as mp

from benchmarks.accuracy.definitions import CATALOGUE, defaults
from tests.catalogue.subjects import PARAMS

STORE = Path(__file__).with_suffix(".csv")

# (bias, scale). Values are stored at all of them, and two derivatives at the first.
POINTS = [
    (0.375, 1.25),
    (0, 1),
    (3, 0.25),
    (-6, 1),
    (0.25, 2**-10),
    (-1, -2.5),
    (1.5, 10),
    (-20, 4),
    (7, -50),
    (-50, 50),
]

# Panels end at every integer near 0 anyway. These are the other kinks.
KINKS = {
    "srelu": lambda t_left, t_right, **_: [t_left, t_right],
    "hard_tanh": lambda low, high: [low, high],
    "hard_shrink": lambda lambd: [-lambd, lambd],
    "soft_shrink": lambda lambd: [-lambd, lambd],
    "threshold": lambda at, **_: [at],
    "tlu": lambda tau: [tau],
    "jump_relu": lambda theta, **_: [theta],
    "apl": lambda b, **_: b,
    "rational": lambda q, **_: [-q[0] / q[1]],
    "quantize": lambda step, low, high: [
        step * (level + 0.5) for level in range(int(mp.nint(low)), int(mp.nint(high)))
    ],
}
OSCILLATING = {"sin", "sinc", "snake", "snake_beta"}
NAMES = [name for name in CATALOGUE if name != "inv_softplus"]


@functools.cache
def _gauss_legendre():
    with mp.workdps(40):
        return list(zip(*mp.gauss_quadrature(20, "legendre"), strict=True))


def quadrature(f, bias, scale, kinks=(), oscillating=False, reach=13):
    """Mean and std of f(scale · z + bias), on panels at most 1 wide in z, and near 0 in x."""
    near = 1000 if oscillating else 12
    cuts = [*range(-near, near + 1), *(side * 1.5**k for k in range(7, 18) for side in (-1, 1))]
    cuts = [(mp.mpf(cut) - bias) / scale for cut in (*cuts, *kinks)]
    cuts = sorted({*range(-reach, reach + 1), *(cut for cut in cuts if abs(cut) < reach)})
    weights, values = [], []
    for low, high in itertools.pairwise(map(mp.mpf, cuts)):
        for node, weight in _gauss_legendre():
            z = (low + high + (high - low) * node) / 2
            weights.append(weight * (high - low) / 2 * mp.npdf(z))
            values.append(f(scale * z + bias))
    mean = mp.fdot(weights, values)
    return mp.matrix([mean, mp.sqrt(mp.fdot(weights, ((y - mean) ** 2 for y in values)))])


def _finer(bias, scale, omega):
    """From Gaussian integrals with a complex exponent, as it has too many waves for panels."""
    bias, scale = mp.mpf(bias), abs(mp.mpf(scale))

    def half(centre, omega):  # E[exp(iω (u + u²)); u > 0]
        root = mp.sqrt(1 / (2 * scale**2) - 1j * omega)
        t = (centre / scale**2 + 1j * omega) / (2 * root)
        return mp.exp(t * t - (centre / scale) ** 2 / 2) * mp.erfc(-t) / (mp.sqrt(8) * scale * root)

    mean = (half(bias, omega) - half(-bias, omega)).imag
    square = (1 - (half(bias, 2 * omega) + half(-bias, 2 * omega)).real) / 2
    return mp.matrix([mean, mp.sqrt(square - mean**2)])


def moments(name, bias, scale, **params):
    params = defaults(CATALOGUE[name]) | params
    if name == "finer":
        return _finer(bias, scale, **params)
    growth = {"exp": 1, "soft_exponential": params.get("alpha")}.get(name, 0)
    return quadrature(
        functools.partial(CATALOGUE[name], **params),
        bias,
        scale,
        kinks=KINKS[name](**params) if name in KINKS else (),
        oscillating=name in OSCILLATING,
        reach=13 + int(2 * growth * abs(scale)),  # e^(2ax) moves the mass of f² out to z = 2a·scale
    )


def derivative(function, arguments, wrt):
    """By central differences, with an error near 10⁻¹⁶. Of a list, the first entry varies."""
    if not wrt:
        return function(**arguments)
    step, value = mp.mpf(10) ** -8, arguments[wrt[0]]
    moved = [
        (value[0] + h, *value[1:]) if type(value) is tuple else value + h for h in (step, -step)
    ]
    above, below = (derivative(function, arguments | {wrt[0]: v}, wrt[1:]) for v in moved)
    return (above - below) / (2 * step)


def rows(name):
    function, params = functools.cache(functools.partial(moments, name)), PARAMS.get(name, {})
    for bias, scale in POINTS:
        yield "given", bias, scale, "", function(bias=bias, scale=scale, **params)
        if params and defaults(CATALOGUE[name]):
            yield "default", bias, scale, "", function(bias=bias, scale=scale)
    arguments = dict(zip(("bias", "scale"), POINTS[0], strict=True)) | params
    for order in (1, 2):
        for wrt in itertools.combinations_with_replacement(arguments, order):
            yield "given", *POINTS[0], " ".join(wrt), derivative(function, arguments, wrt)


@functools.cache
def stored():
    """{(name, "given" or "default", wrt): [(mean, std) at each point]}."""
    table = {}
    for row in csv.DictReader(STORE.read_text().splitlines()):
        key = row["name"], row["params"], tuple(row["wrt"].split())
        table.setdefault(key, []).append((float(row["mean"]), float(row["std"])))
    return table


if __name__ == "__main__":
    chosen, before = sys.argv[1:] or NAMES, list(csv.reader(STORE.read_text().splitlines()))
    with STORE.open("w") as file, mp.workdps(40):
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["name", "params", "bias", "scale", "wrt", "mean", "std"])
        for name in NAMES:
            writer.writerows(row for row in before if row[0] == name and name not in chosen)
            for *key, pair in rows(name) if name in chosen else ():
                writer.writerow([name, *key, *(mp.nstr(mp.chop(v, 1e-20), 17) for v in pair)])
