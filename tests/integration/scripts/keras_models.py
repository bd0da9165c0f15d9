"""Train, save and load a Keras model at the path given, from the one that is there if any."""

import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import ogive as og

X = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)


def bent(slope):
    @og.activation
    def bent(x):
        return x if x > 0 else slope * og.math.tanh(x)

    return bent


def activations():
    return [og.snake, bent(0.5), og.normalized("relu"), og.sparsemax]


def by_numpy(model, functions):
    y = X
    for layer, f in zip(model.layers, functions, strict=True):
        kernel, bias = layer.get_weights()
        y = f(y @ kernel + bias)
    return y


def check(model, functions):
    assert [layer.activation for layer in model.layers] == functions
    np.testing.assert_allclose(model.predict(X, verbose=0), by_numpy(model, functions), atol=1e-5)


def build():
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(4, activation=f) for f in activations()]
    return keras.Sequential([keras.Input((4,)), *layers])


def load_before_anything_is_defined(path):
    with pytest.raises((TypeError, ValueError), match="uses the formula bent"):
        keras.saving.load_model(path)
    edited = bent(0.25)
    objects = {"bent": edited, "normalized_relu": og.normalized("relu")}
    assert keras.saving.load_model(path, objects).layers[1].activation is edited
    functions = activations()
    model = keras.saving.load_model(path)
    check(model, functions)
    return model


def main(path):
    model = load_before_anything_is_defined(path) if path.exists() else build()
    model.compile("sgd", "mse")
    before = model.get_weights()[0]
    model.train_on_batch(X, X)
    assert (model.get_weights()[0] != before).any()
    model.save(path)
    check(keras.saving.load_model(path), activations())
    for unit in (og.swiglu, og.gated(bent(0.5))):
        assert keras.activations.deserialize(keras.activations.serialize(unit)) == unit


if __name__ == "__main__":
    main(Path(sys.argv[1]))
