"""The bias and scale at which a deep plain stack of normalized layers starts well.

A normalized layer multiplies the gradients' variance by χ = scale² · E[f′²] / Var[f], which is 1
for a straight line and more for anything else. `tailor` solves χ^depth = ζ.
"""

import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from ogive import frameworks
from ogive.catalogue import get_formula
from ogive.formulas import Formula, parameters
from ogive.graph import ops
from ogive.graph.node import NAN, select, var
from ogive.graph.program import Program, ProgramFamily, program
from ogive.memo import memoized
from ogive.statistics.moments import moment_graphs, require_defined

DEFAULT_ZETA = 1.5
_SMALLEST_STD = 1e-3  # the layers' default `min_std`, under which they no longer normalize
_OFFSETS = np.geomspace(0.01, 20, 56)
_BIASES = np.concatenate([_OFFSETS[::-1], [0.0], -_OFFSETS])
_SCALES = np.geomspace(1e-4, 20, 28)
_TIE_BREAK = 0.1  # among starts of like drift, a small bias and a scale near 1 win


def tailor(
    f: Callable[..., Any] | str, depth: int, *, zeta: float = DEFAULT_ZETA, **params: Any
) -> tuple[float, float]:
    """The (bias, scale) at which `depth` normalized layers grow the gradients' variance ζ-fold.

    A larger `zeta` gives a less linear network; 1.5 to 5 all train. `params` are f's own.

    Where f has a corner at 0, like ReLU, the scale stays 1 and the bias moves away from the
    corner. Otherwise the scale shrinks, around the bias at which the stack divides an error in its
    input's variance by ζ. (Martens et al. 2021, Deep Kernel Shaping, leave that error as it is.
    Then a sample with a few times the usual variance blows up in a deep stack.)

    Raises a ValueError, with the reason, where there is no such start: for a straight line, say.
    """
    formula = get_formula(f)
    if "zeta" in formula.defaults:
        raise ValueError(
            f"{formula.name} has a parameter named zeta, which tailor needs for itself. Rename "
            "that parameter."
        )
    if isinstance(depth, bool) or not isinstance(depth, numbers.Integral) or depth < 1:
        raise ValueError(f"depth counts layers, so it is a whole number from 1 up, not {depth!r}.")
    if not 1 < zeta < math.inf:
        raise ValueError(
            f"zeta must be finite and above 1, not {zeta!r}: only a straight line keeps the "
            "gradients' variance as it is. Values from 1.5 to 5 train well."
        )
    frozen = tuple((name, _freeze(formula, name, params[name])) for name in sorted(params))
    return _tailor(formula, int(depth), float(zeta), frozen)


def _freeze(f: Formula[...], name: str, value: Any) -> float | tuple[float, ...]:
    """A parameter as plain numbers, which a cache can hash."""
    if name not in f.defaults:
        raise TypeError(parameters.unknown_parameter(f.name, name, f.defaults))
    value = np.asarray(value.tolist() if hasattr(value, "tolist") else value, np.float64)
    is_list = isinstance(f.defaults[name], tuple)
    if value.size != (len(value) if is_list and value.ndim else 1):
        raise ValueError(
            f"tailor finds one start for all channels, but {name} has shape {value.shape}. "
            "Give every channel the same value."
        )
    return tuple(value.ravel().tolist()) if is_list else value.item()


@memoized  # every layer of a stack asks the same question
def _tailor(
    f: Formula[...], depth: int, zeta: float, params: tuple[tuple[str, Any], ...]
) -> tuple[float, float]:
    require_defined(f, dict(params))
    stack = _Stack(f, depth, zeta, dict(params))
    with np.errstate(all="ignore"):  # the search passes through flat and overflowing regions
        start = stack.move_bias() if 0 in f.kinks(**stack.params) else None
        start = start or stack.shrink_scale()
        if start is None:
            raise ValueError(
                f"{f.name} cannot be tailored to depth {depth} with zeta={zeta}: {stack.why_not()}"
            )
    return start


class _Stack:
    """`depth` layers of normalized f. The methods take arrays of biases and scales."""

    def __init__(self, f: Formula[...], depth: int, zeta: float, params: dict[str, Any]) -> None:
        self.f, self.depth, self.zeta, self.params = f, depth, zeta, params

    def std_and_chi(self, bias: Any, scale: Any) -> Any:
        signature, values = parameters.flatten(self.f.defaults, self.params)
        return frameworks.call(_std_and_chi(self.f), signature, [bias, scale, *values])

    def excess(self, bias: Any, scale: Any) -> Any:
        return self.std_and_chi(bias, scale)[1] - self.zeta ** (1 / self.depth)

    def drift(self, bias: Any, scale: Any) -> Any:
        """How far the stack is from dividing an error in its input's variance by ζ, in logs."""
        step = 1e-3
        (low, high), _ = self.std_and_chi(bias, scale * np.exp([[-step], [step]]))
        factor = np.log(high / low) / (2 * step)  # one layer's: d log std / d log scale
        return np.abs(self.depth * np.log(factor) + math.log(self.zeta))

    def move_bias(self) -> tuple[float, float] | None:
        """At scale 1, the solution with the largest bias, unless f saturates there."""
        (bias,) = _first_root(self.excess, _BIASES, np.ones(1))
        (std, std_at_corner), _ = self.std_and_chi(np.array([bias, 0]), np.ones(1))
        return (float(bias), 1.0) if bias <= 0 or std > std_at_corner / 2 else None

    def shrink_scale(self) -> tuple[float, float] | None:
        """Of each bias's smallest solving scale, the one that drifts least."""
        scales = _first_root(lambda scale, bias: self.excess(bias, scale), _SCALES, _BIASES)
        biases, scales = _BIASES[~np.isnan(scales)], scales[~np.isnan(scales)]
        if not biases.size:
            return None
        cost = self.drift(biases, scales) + _TIE_BREAK * (np.abs(biases) + np.abs(np.log(scales)))
        best = np.argmin(np.nan_to_num(cost, nan=np.inf).round(4))  # an odd f ties: bias > 0 wins
        return float(biases[best]), float(scales[best])

    def why_not(self) -> str:
        _, chi = self.std_and_chi(_BIASES[:, None], _SCALES)
        chi = chi[np.isfinite(chi)]
        if not chi.any():
            return "it is flat, so no gradient passes through it. Declare a surrogate derivative."
        if np.allclose(chi, 1, rtol=0, atol=1e-6):
            return "it is a straight line, which needs no tailoring at any depth."
        return (
            f"each layer would have to multiply the gradients' variance by "
            f"{self.zeta ** (1 / self.depth):.7g}, and where it is steep enough to normalize it "
            f"gives {chi.min():.7g} to {chi.max():.7g}. Try another zeta or another activation."
        )


@memoized
def _std_and_chi(f: Formula[...]) -> ProgramFamily:
    """Programs of bias, scale and f's parameters. χ is NaN where f cannot be normalized."""

    def build(signature: parameters.Signature) -> Program:
        bias, scale = var(0), var(1)
        symbols, count = parameters.symbols(f.name, f.defaults, signature, first=2)
        _, std = moment_graphs(f, bias, scale, symbols)
        slope_mean, slope_std = moment_graphs(f.derivative(), bias, scale, symbols)
        chi = (slope_mean**2 + slope_std**2) * (scale / std) ** 2
        return program(count, [*map(ops.precise, (std, select(std >= _SMALLEST_STD, chi, NAN)))])

    return ProgramFamily(f"tailor:{f.key}", build)


def _first_root(function: Any, path: np.ndarray, settings: np.ndarray) -> np.ndarray:
    """For each setting, where function(point, setting) first rises through 0 along the path.

    NaN where it never does.
    """
    from scipy.optimize.elementwise import find_root

    values = function(path, settings[:, None])
    rises = (values[:, :-1] < 0) & (values[:, 1:] >= 0)
    found, roots = rises.any(axis=1), np.full(settings.shape, np.nan)
    if found.any():
        index = rises[found].argmax(axis=1)
        bracket = np.sort([path[index], path[index + 1]], axis=0)
        result = find_root(function, bracket, args=(settings[found],), tolerances={"xrtol": 1e-10})
        roots[found] = np.where(result.success, result.x, np.nan)
    return roots
