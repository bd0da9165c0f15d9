"""The layers whose checkpoints are kept in checkpoints.json.

After adding a layer here, run `python -m tests.layers.checkpoints`. That records what is missing,
and never changes an entry: an old one that no longer loads is a fault in the package.
"""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx

import ogive.flax
import ogive.torch
from tests.layers.drivers import Torch, normal
from tests.layers.subjects import scaled

PATH = Path(__file__).with_suffix(".json")

# One checkpoint serves every adapter. The input has shape (2, 4).
LAYERS = {
    "shared": ("Activation", ["prelu"], {}),
    "per channel": ("Activation", ["xielu", 4], {"axis": 1}),
    "reflected": ("Activation", ["isru", 4], {"axis": 1, "learn": True}),
    "lists": ("Activation", ["rational", 4], {"axis": 1}),
    "Gated": ("Gated", ["swish", 2], {"axis": 1, "learn": True}),
    "Normalized": ("Normalized", ["prelu", 4], {"axis": 1}),
    "no softplus": ("BiasSELUNorm", [4], {"axis": 1, "softplus": False}),
    "BiasReluNorm": ("BiasReluNorm", [4], {"axis": 1}),
    "BiasSELUNorm": ("BiasSELUNorm", [4], {"axis": 1}),
    # A tailored value that is not learned is not stored, so these pin `tailor` itself.
    "depth, fixed scale": ("Normalized", ["silu", 4], {"axis": 1, "depth": 20, "scale": False}),
    "depth, fixed bias": ("Normalized", ["relu", 4], {"axis": 1, "depth": 20, "bias": False}),
    "groups": ("Activation", ["snake_beta", 4], {"axis": 1, "shared": "beta", "groups": 2}),
    "lists in groups": ("Activation", ["rational", 4], {"axis": 1, "shared": "q", "groups": 2}),
    "rows": ("Activation", [scaled, 4], {"axis": 1}),
    "Normalized in groups": ("Normalized", ["prelu", 4], {"axis": 1, "groups": 2}),
    "Maxout": ("Maxout", [2], {"axis": 1}),
    "KSparse": ("KSparse", [2], {"axis": 1}),
}

# These follow their framework's own layout. Each has the rank of its input.
NETWORKS = {
    "UnitLinear": (lambda m, **rngs: m.UnitLinear(2, 3, **rngs), 2),
    "UnitConv1d": (lambda m, **rngs: m.UnitConv1d(2, 2, 2, **rngs), 3),
    "UnitConv2d": (lambda m, **rngs: m.UnitConv2d(2, 2, 2, **rngs), 4),
    "UnitConv3d": (lambda m, **rngs: m.UnitConv3d(2, 1, 2, **rngs), 5),
    "Residual": (lambda m, **rngs: m.Residual(m.UnitLinear(2, 2, **rngs)), 2),
    "MLP": (lambda m, **rngs: m.MLP(2, 2, 3, 3, **rngs), 2),
}


class TorchNetwork:
    def __init__(self, build):
        self.model = build(ogive.torch)
        self.params = self.model.state_dict()

    def load(self, **params):
        self.model.load_state_dict({name: torch.tensor(p) for name, p in params.items()})
        return self

    def __call__(self, x):
        return self.model(torch.tensor(x)).detach().numpy()


class NnxNetwork:
    def __init__(self, build):
        self.graph, state = nnx.split(nnx.eval_shape(lambda: build(ogive.flax, rngs=nnx.Rngs(0))))
        self.params = {".".join(path): p.get_value() for path, p in nnx.to_flat_state(state)}

    def load(self, **params):
        shapes = {name: np.shape(p) for name, p in params.items()}
        assert shapes == {name: p.shape for name, p in self.params.items()}
        flat = {tuple(name.split(".")): jnp.float32(np.array(p)) for name, p in params.items()}
        self.model = nnx.merge(self.graph, nnx.traversals.unflatten_mapping(flat))
        return self

    def __call__(self, x):
        return np.asarray(nnx.jit(lambda model: model(x))(self.model))


def record(layer, shape):
    def draw(shape, seed):
        return normal(*shape, seed=seed).astype(float).round(2).tolist()

    state = {name: draw(p.shape, seed) for seed, (name, p) in enumerate(layer.params.items(), 3)}
    x = draw(shape, 0)
    y = layer.load(**state)(np.float32(x))
    return {"state": state, "x": x, "y": y.astype(float).round(6).tolist()}


def main():
    saved = json.loads(PATH.read_text()) if PATH.exists() else {}
    for name, (kind, args, options) in LAYERS.items():
        saved.setdefault(name, record(Torch(kind, *args, **options), (2, 4)))
    for name, (build, rank) in NETWORKS.items():
        for network in (TorchNetwork, NnxNetwork):
            saved.setdefault(f"{network.__name__} {name}", record(network(build), (2,) * rank))
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in saved.items())
    PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
