"""Pieces of models that are usually fused by hand: ours, and the code that their papers give.

The peers are written once, over any library's namespace `xp`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import pi

import numpy as np

import ogive as og


@og.activation
def lstm_cell(input_gate, forget_gate, candidate, output_gate, cell):
    cell = og.sigmoid(forget_gate) * cell + og.sigmoid(input_gate) * og.tanh(candidate)
    return og.sigmoid(output_gate) * og.tanh(cell), cell


@og.activation
def spiking_step(current, potential, decay=0.9):
    potential = decay * potential + current
    fired = og.spike(potential - 1)
    return fired, potential - fired


def _rms_norm(xp, x, weight=1):
    return x * xp.rsqrt(xp.mean(x * x) + 1e-6) * weight


def _layer_norm(xp, x, weight, bias):
    centred = x - xp.mean(x)
    return centred * xp.rsqrt(xp.mean(centred * centred) + 1e-5) * weight + bias


def _poly_norm(xp, x, weight, bias):
    powers = x, x * x, x * x * x
    return sum((w * _rms_norm(xp, power) for w, power in zip(weight, powers, strict=True)), bias)


def _dyt(xp, x, alpha, weight, bias):
    return weight * xp.tanh(alpha * x) + bias


def _clamped_swiglu(xp, gate, value):
    gate = xp.clip(gate, None, 7.0)
    return gate * xp.sigmoid(1.702 * gate) * (xp.clip(value, -7.0, 7.0) + 1)


def _quantize(xp, x, step):
    levels = xp.clip(x / step, -128, 127)
    return (levels + xp.detach(xp.round(levels) - levels)) * step


def _lstm_cell(xp, input_gate, forget_gate, candidate, output_gate, cell):
    cell = xp.sigmoid(forget_gate) * cell + xp.sigmoid(input_gate) * xp.tanh(candidate)
    return xp.sigmoid(output_gate) * xp.tanh(cell), cell


def _spiking_step(xp, current, potential):
    potential = 0.9 * potential + current
    fired = xp.spike(potential - 1)
    return fired, potential - fired


def surrogate_slope(x):
    """What a library's `xp.spike` has for a derivative."""
    return 1 / (1 + (pi * x) ** 2)


@dataclass(frozen=True)
class Block:
    ours: Callable
    textbook: Callable
    shared: dict = field(default_factory=dict)  # the starts of learned numbers
    per_channel: dict = field(default_factory=dict)

    def learned(self, channels, make):
        """The learned arguments, with `make` applied to each one's NumPy array."""

        def each(start):
            return tuple(map(each, start)) if isinstance(start, tuple) else make(np.array(start))

        spread = {name: make(np.full(channels, start)) for name, start in self.per_channel.items()}
        return {name: each(start) for name, start in self.shared.items()} | spread


BLOCKS = {
    "rms_norm": Block(og.rms_norm, _rms_norm, per_channel={"weight": 1.0}),
    "layer_norm": Block(og.layer_norm, _layer_norm, per_channel={"weight": 1.0, "bias": 0.0}),
    "poly_norm": Block(og.poly_norm, _poly_norm, {"weight": (0.4, 0.3, 0.2), "bias": 1.0}),
    "dyt": Block(og.dyt, _dyt, {"alpha": 0.5}, {"weight": 1.0, "bias": 0.0}),
    "clamped_swiglu": Block(og.clamped_swiglu, _clamped_swiglu),
    "quantize": Block(og.quantize, _quantize, {"step": 0.02}),
    "lstm_cell": Block(lstm_cell, _lstm_cell),
    "spiking_step": Block(spiking_step, _spiking_step),
}
