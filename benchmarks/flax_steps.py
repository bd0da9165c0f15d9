"""Whole training steps in Flax NNX under jit, ours beside BatchNorm's, with Adam.

`python -m benchmarks.flax_steps` prints a table of docs/speed.md.
"""

import argparse
from functools import partial
from statistics import geometric_mean

import jax
import optax
from flax import nnx

import ogive.flax as of
from benchmarks.speed import timing
from benchmarks.steps import CLASSES, INPUTS, SIZES


def stack(layers, inputs, width, depth, rngs, end=()):
    hidden = [each for n in [inputs] + [width] * (depth - 1) for each in layers(n)]
    return nnx.Sequential(*hidden, *end, nnx.Linear(width, CLASSES, rngs=rngs))


def batch_norm_mlp(width, depth, dropout, rngs):
    def layers(inputs):
        linear = nnx.Linear(inputs, width, use_bias=False, rngs=rngs)
        dropped = [nnx.Dropout(dropout, rngs=rngs)] if dropout else []
        return [linear, nnx.BatchNorm(width, rngs=rngs), jax.nn.silu, *dropped]

    return stack(layers, INPUTS, width, depth, rngs)


def mlps(width, depth, rngs, dropout=0.0):
    ours = of.MLP(INPUTS, CLASSES, width, depth, dropout=dropout, rngs=rngs)
    return ours, batch_norm_mlp(width, depth, dropout, rngs), (INPUTS,)


def by_hand(width, depth, rngs):
    def layers(inputs):
        return [of.UnitLinear(inputs, width, rngs=rngs), of.Normalized("silu", width)]

    ours = stack(layers, INPUTS, width, depth, rngs)
    return ours, batch_norm_mlp(width, depth, 0, rngs), (INPUTS,)


def cnns(rngs, width=32, depth=6):
    def ours(inputs):
        return [of.UnitConv2d(inputs, width, 3, rngs=rngs), of.Normalized("relu", width)]

    def theirs(inputs):
        conv = nnx.Conv(inputs, width, (3, 3), use_bias=False, rngs=rngs)
        return [conv, nnx.BatchNorm(width, rngs=rngs), jax.nn.relu]

    end = [lambda x: x.mean((1, 2))]
    return *(stack(each, 1, width, depth, rngs, end) for each in (ours, theirs)), (28, 28, 1)


NARROW = [(f"`MLP`, {d} × {w}", partial(mlps, w, d), batch) for d, w, batch in SIZES]
OTHERS = [
    ("`MLP`, 24 × 96, with dropout", partial(mlps, 96, 24, dropout=0.1), 32),
    ("`MLP`, 8 × 64", partial(mlps, 64, 8), 4096),
    ("`MLP`, 16 × 256", partial(mlps, 256, 16), 64),
    ("`MLP`, 16 × 256", partial(mlps, 256, 16), 2048),
    ("`MLP`, 4 × 1024", partial(mlps, 1024, 4), 2),
    ("`MLP`, 4 × 1024", partial(mlps, 1024, 4), 128),
    ("`MLP`, 4 × 1024", partial(mlps, 1024, 4), 1024),
    ("`UnitLinear` and `Normalized`, 12 × 64", partial(by_hand, 64, 12), 64),
    ("`UnitLinear` and `Normalized`, 4 × 1024", partial(by_hand, 1024, 4), 32),
    ("plain CNN", cnns, 2),
    ("plain CNN", cnns, 64),
]


def stepper(model, x, labels):
    """A call that trains for one step, and has run once."""
    (graph, params, rest), adam = nnx.split(model, nnx.Param, ...), optax.adam(1e-5)

    def loss(params, rest, x):
        model = nnx.merge(graph, params, rest, copy=True)
        losses = optax.softmax_cross_entropy_with_integer_labels(model(x), labels)
        return losses.mean(), nnx.split(model, nnx.Param, ...)[2]

    state, tree = jax.tree.flatten((params, rest, adam.init(params)))

    @partial(jax.jit, donate_argnums=0)
    def update(state, x):
        params, rest, moments = tree.unflatten(state)
        slopes, rest = jax.grad(loss, has_aux=True)(params, rest, x)
        changes, moments = adam.update(slopes, moments)
        return jax.tree.leaves((optax.apply_updates(params, changes), rest, moments))

    def call():
        state[:] = update(state, x)
        state[0].block_until_ready()

    call()
    return call


def measure(build, batch, seconds):
    """Our seconds for a step, and the rival's."""
    rngs = nnx.Rngs(0)
    *models, shape = build(rngs)
    x, labels = (
        jax.random.normal(rngs(), (batch, *shape)),
        jax.random.randint(rngs(), (batch,), 0, CLASSES),
    )
    calls = {side: stepper(model, x, labels) for side, model in enumerate(models)}
    return timing.interleave(calls, timing.wall_clock, seconds).values()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2, help="the least time for a network")
    parser.add_argument("--only", default="", help="run the networks with this in their name")
    options, narrow = parser.parse_args(), []
    timing.settle_allocator()
    print(f"JAX {jax.__version__}, {jax.devices()[0].device_kind}\n")
    print("| network | batch | our step, ms | against BatchNorm |\n| --- | --: | --: | --: |")
    for case in (each for each in NARROW + OTHERS if options.only in each[0]):
        name, build, batch = case
        own, rival = measure(build, batch, options.seconds)
        narrow += [rival / own] * (case in NARROW)
        print(f"| {name} | {batch} | {1000 * own:.2f} | {rival / own:.2f} |", flush=True)
    if narrow:
        print(f"\nThe MLPs up to 96 wide, as a geometric mean: {geometric_mean(narrow):.2f}\n")


if __name__ == "__main__":
    main()
