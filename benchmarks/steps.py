"""Whole training steps, ours beside BatchNorm's: time with fused Adam, and memory.

`python -m benchmarks.steps` prints a table of docs/speed.md. The memory is what the process
holds between the forward and the backward pass, as glibc counts it, so it needs Linux.
"""

import argparse
import ctypes
import gc
from functools import partial
from statistics import geometric_mean

import torch
from torch import nn

from benchmarks.speed import timing
from benchmarks.training.models import resnet
from ogive.torch import MLP, BiasSELUNorm, Normalized, UnitConv2d, UnitLinear

INPUTS, CLASSES = 64, 10


def stack(linear, activation, width, depth):
    sizes = [INPUTS] + [width] * (depth - 1)
    layers = [each for size in sizes for each in (linear(size, width), *activation(width))]
    return nn.Sequential(*layers, nn.Linear(width, CLASSES))


def plain_linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def batch_norm_mlp(activation, width, depth):
    return stack(plain_linear, lambda n: [nn.BatchNorm1d(n), activation()], width, depth)


def cnn(conv, activation, width=32, depth=6):
    layers = []
    for inputs in [1] + [width] * (depth - 1):
        layers += [conv(inputs, width, 3, padding=1, bias=False), *activation(width)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, CLASSES))


def mlps(width, depth):
    return MLP(INPUTS, CLASSES, width, depth), batch_norm_mlp(nn.SiLU, width, depth), (INPUTS,)


def by_hand(linear, width, depth):
    ours = stack(linear, lambda n: [BiasSELUNorm(n)], width, depth)
    return ours, batch_norm_mlp(nn.SELU, width, depth), (INPUTS,)


def cnns():
    theirs = cnn(nn.Conv2d, lambda n: [nn.BatchNorm2d(n), nn.ReLU(inplace=True)])
    return cnn(UnitConv2d, lambda n: [Normalized("relu", n)]), theirs, (1, 28, 28)


def resnets():
    return resnet("ogive"), resnet("BatchNorm"), (1, 28, 28)


def channels_last(build):
    *models, shape = build()
    return *(model.to(memory_format=torch.channels_last) for model in models), shape


# BatchNorm cannot train on one sample, so the smallest batch is 2.
NARROW = [
    (f"`MLP`, {depth} × {width}", partial(mlps, width, depth), batch)
    for depth, width in [(12, 32), (64, 64), (24, 96)]
    for batch in (2, 32, 128)
]
OTHERS = [
    ("`MLP`, 16 × 256", partial(mlps, 256, 16), 64),
    ("`MLP`, 16 × 256", partial(mlps, 256, 16), 2048),
    ("`MLP`, 4 × 1024", partial(mlps, 1024, 4), 2),
    ("`nn.Linear` and `BiasSELUNorm`, 64 × 64", partial(by_hand, plain_linear, 64, 64), 64),
    ("`UnitLinear` and `BiasSELUNorm`, 64 × 64", partial(by_hand, UnitLinear, 64, 64), 64),
    ("plain CNN", cnns, 2),
    ("plain CNN", cnns, 64),
    ("plain CNN, channels last", partial(channels_last, cnns), 64),
    ("ResNet", resnets, 2),
    ("ResNet", resnets, 256),
    ("ResNet, channels last", partial(channels_last, resnets), 256),
]
FLAX = [(12, 32, 32), (64, 64, 2), (64, 64, 128)]


def step(model, optimizer, x, labels):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), labels).backward()
    optimizer.step()


def bytes_in_use():
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = type(
        "Info", (ctypes.Structure,), {"_fields_": [("n", ctypes.c_size_t * 10)]}
    )
    counts = mallinfo().n
    return counts[4] + counts[7]  # in blocks of their own, and in the heaps


def bytes_kept(model, x):
    gc.collect()
    before, loss = bytes_in_use(), model(x).sum()
    kept = bytes_in_use() - before
    loss.backward()
    return kept


def measure(build, batch, seconds, compiled):
    """The seconds for a step, ours and the rival's: eager, and then compiled. Also the bytes that
    each keeps when eager."""
    torch.manual_seed(0)
    *models, shape = build()
    x, labels = torch.randn(batch, *shape), torch.randint(CLASSES, (batch,))
    if compiled:
        torch.compiler.reset()
        models += [torch.compile(model, dynamic=False) for model in build()[:2]]
    calls = {
        i: partial(step, model, torch.optim.Adam(model.parameters(), 1e-5, fused=True), x, labels)
        for i, model in enumerate(models)
    }
    for call in [*calls.values()] * 2:
        call()
    timing.settle_threads()
    times = list(timing.interleave(calls, timing.wall_clock, seconds).values())
    return times[::2], times[1::2], [bytes_kept(model, x) for model in models[:2]]


def measure_flax(width, depth, batch, seconds):
    """Our seconds for a step under jit, and the rival's."""
    import jax
    import optax
    from flax import nnx

    import ogive.flax

    rngs, layers = nnx.Rngs(0), []
    for inputs in [INPUTS] + [width] * (depth - 1):
        linear = nnx.Linear(inputs, width, use_bias=False, rngs=rngs)
        layers += [linear, nnx.BatchNorm(width, rngs=rngs), jax.nn.silu]
    theirs = nnx.Sequential(*layers, nnx.Linear(width, CLASSES, rngs=rngs))
    x = jax.random.normal(rngs(), (batch, INPUTS))
    labels, adam = jax.random.randint(rngs(), (batch,), 0, CLASSES), optax.adam(1e-5)

    def stepper(model):
        graph, params, rest = nnx.split(model, nnx.Param, ...)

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

    calls = enumerate(
        map(stepper, (ogive.flax.MLP(INPUTS, CLASSES, width, depth, rngs=rngs), theirs))
    )
    return timing.interleave(dict(calls), timing.wall_clock, seconds).values()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2, help="the least time for a network")
    parser.add_argument("--compiled", action="store_true", help="also time both sides compiled")
    parser.add_argument("--only", default="", help="run the networks with this in their name")
    options = parser.parse_args()
    timing.settle_allocator()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    columns = ["batch", "our step, ms", "against eager", "against compiled", "both compiled"]
    columns += ["our MB", "BatchNorm's MB"]
    print(f"| network | {' | '.join(columns)} |\n| --- |" + " --: |" * len(columns))
    narrow = []
    for case in (each for each in (*NARROW, *OTHERS) if options.only in each[0]):
        name, build, batch = case
        ours, theirs, kept = measure(build, batch, options.seconds, options.compiled)
        gains = [rival / ours[0] for rival in theirs] + [theirs[-1] / own for own in ours[1:]]
        narrow += [gains] * (case in NARROW)
        cells = [f"{each:.2f}" for each in (1000 * ours[0], *gains, *(n / 1e6 for n in kept))]
        cells[2:2] = [] if options.compiled else ["", ""]
        print(f"| {name} | {batch} | {' | '.join(cells)} |", flush=True)
    for depth, width, batch in FLAX if options.only in "Flax" else ():
        own, rival = measure_flax(width, depth, batch, options.seconds)
        times = f"{1000 * own:.2f} | | | {rival / own:.2f}"
        print(f"| Flax `MLP`, {depth} × {width} | {batch} | {times} | | |", flush=True)
    if narrow:
        means = ", ".join(f"{geometric_mean(each):.2f}" for each in zip(*narrow, strict=True))
        print(f"\nThe MLPs up to 96 wide, as geometric means: {means}")


if __name__ == "__main__":
    main()
