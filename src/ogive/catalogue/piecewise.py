"""Functions made of lines and parabolas. Where torch has the function, its kinks are ours."""

from __future__ import annotations

from ogive import math
from ogive.catalogue.domains import NON_NEGATIVE, POSITIVE
from ogive.formulas import Real, activation
from ogive.graph.ops import damp


@activation
def identity(x: Real) -> Real:
    """x."""
    return x


@activation
def step(x: Real) -> Real:
    """1 if x ≥ 0, else 0. The derivative is 0 everywhere."""
    return 1 if x >= 0 else 0


@activation
def relu(x: Real) -> Real:
    """max(0, x). The slope at 0 is 0.

    Nair and Hinton 2010, Rectified Linear Units Improve Restricted Boltzmann Machines.
    """
    return 0 if x <= 0 else x


@activation(learned=["alpha"])
def prelu(x: Real, alpha: Real = 0.25) -> Real:
    """x if x > 0, else αx. The slope at 0 is α.

    He et al. 2015, Delving Deep into Rectifiers.
    """
    return x if x > 0 else damp(x, alpha)


@activation
def leaky_relu(x: Real, alpha: Real = 0.01) -> Real:
    """x if x > 0, else αx. The slope at 0 is α.

    Maas et al. 2013, Rectifier Nonlinearities Improve Neural Network Acoustic Models.
    """
    return prelu(x, alpha)


@activation(learned=["t_left", "a_left", "t_right", "a_right"])
def srelu(
    x: Real, t_left: Real = -1.0, a_left: Real = 0.2, t_right: Real = 1.0, a_right: Real = 1.0
) -> Real:
    """x between t_left and t_right, with slopes a_left and a_right from those points outward.

    Jin et al. 2016, Deep Learning with S-shaped Rectified Linear Activation Units.
    """
    if x <= t_left:
        return damp(x, a_left) + t_left * (1 - a_left)
    return damp(x, a_right) + t_right * (1 - a_right) if x >= t_right else x


@activation
def relu6(x: Real) -> Real:
    """clip(x, 0, 6). The slope at both corners is 0.

    Krizhevsky 2010, Convolutional Deep Belief Networks on CIFAR-10.
    """
    return math.clip(x, 0, 6)


@activation
def relu2(x: Real) -> Real:
    """max(0, x)². The second derivative at 0 is 0.

    So et al. 2021, Primer: Searching for Efficient Transformers for Language Modeling.
    """
    return 0 if x <= 0 else x * x


@activation(learned=["gain", "shift"])
def star_relu(x: Real, gain: Real = 0.8944, shift: Real = -0.4472) -> Real:
    """gain · max(0, x)² + shift. The second derivative at 0 is 0.

    Yu et al. 2022, MetaFormer Baselines for Vision.
    """
    return shift if x <= 0 else damp(x, damp(x, gain)) + shift


@activation
def hard_sigmoid(x: Real) -> Real:
    """clip(x + 3, 0, 6) / 6. The slope at ±3 is 0.

    Howard et al. 2019, Searching for MobileNetV3.
    """
    return 0 if x <= -3 else 1 if x >= 3 else (x + 3) * (1 / 6)


@activation
def hard_swish(x: Real) -> Real:
    """x · hard_sigmoid(x). The slope is 0 at −3 and 1 at 3.

    Howard et al. 2019, Searching for MobileNetV3.
    """
    return 0 if x <= -3 else x if x >= 3 else x * ((x + 3) * (1 / 6))


@activation
def hard_mish(x: Real) -> Real:
    """x/2 · clip(x + 2, 0, 2). The slope is 0 at −2 and 1 at 0."""
    return 0 if x <= -2 else x if x >= 0 else x * (x / 2 + 1)


@activation
def hard_tanh(x: Real, low: Real = -1.0, high: Real = 1.0) -> Real:
    """clip(x, low, high). The slope at both corners is 0.

    Collobert 2004, Large Scale Machine Learning.
    """
    return math.clip(x, low, high)


@activation(domains={"lambd": NON_NEGATIVE})
def hard_shrink(x: Real, lambd: Real = 0.5) -> Real:
    """x if |x| > λ, else 0. The slope at ±λ is 0.

    Donoho and Johnstone 1994, Ideal Spatial Adaptation by Wavelet Shrinkage.
    """
    return 0 if abs(x) <= lambd else x


@activation(domains={"lambd": NON_NEGATIVE})
def soft_shrink(x: Real, lambd: Real = 0.5) -> Real:
    """x − clip(x, −λ, λ). The slope at ±λ is 0.

    Donoho and Johnstone 1994, Ideal Spatial Adaptation by Wavelet Shrinkage.
    """
    return x - lambd if x > lambd else 0 if x >= -lambd else x + lambd


@activation
def threshold(x: Real, at: Real = 0.0, value: Real = 0.0) -> Real:
    """x if x > at, else value. The slope at the threshold is 0."""
    return value if x <= at else x


@activation(learned=["tau"])
def tlu(x: Real, tau: Real = 0.0) -> Real:
    """max(x, τ). At τ the slope in x is 0 and that in τ is 1.

    Singh and Krishnan 2020, Filter Response Normalization Layer.
    """
    return tau if x <= tau else x


def _jump_surrogate(x: Real, theta: Real, bandwidth: Real) -> Real:
    return -theta / bandwidth if abs(x - theta) < bandwidth / 2 else 0


@activation(
    derivative={"theta": _jump_surrogate}, learned=["theta"], domains={"bandwidth": POSITIVE}
)
def jump_relu(x: Real, theta: Real = 0.0, bandwidth: Real = 0.001) -> Real:
    """x if x > θ, else 0. The slope at θ is 0.

    The derivative in θ is a surrogate: −θ / bandwidth where |x − θ| < bandwidth / 2, else 0.

    Rajamanoharan et al. 2024, Jumping Ahead: Improving Reconstruction Fidelity with JumpReLU
    Sparse Autoencoders.
    """
    return 0 if x <= theta else x


@activation
def sparse_plus(x: Real) -> Real:
    """0 if x ≤ −1, x if x ≥ 1, else (x + 1)² / 4. The second derivative at ±1 is 0.

    Blondel et al. 2020, Learning with Fenchel-Young Losses.
    """
    return 0 if x <= -1 else x if x >= 1 else (x / 2 + 0.5) ** 2


@activation
def sparse_sigmoid(x: Real) -> Real:
    """clip((x + 1) / 2, 0, 1). The slope at ±1 is 0.

    Blondel et al. 2020, Learning with Fenchel-Young Losses.
    """
    return 0 if x <= -1 else 1 if x >= 1 else x / 2 + 0.5
