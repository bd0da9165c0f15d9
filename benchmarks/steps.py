"""Whole training steps, ours beside BatchNorm's: time with fused Adam, and memory.

`python -m benchmarks.steps` prints a table of docs/speed.md, or of docs/gpu.md on a GPU. The memory
is what the process holds between the forward and the backward pass, as the GPU's allocator or glibc
counts it. The latter needs Linux.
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


def batch_norm_mlp(activation, width, depth, dropout=0.0):
    def between(n):
        return [nn.BatchNorm1d(n), activation()] + [nn.Dropout(dropout)] * bool(dropout)

    return stack(plain_linear, between, width, depth)


def cnn(conv, activation, width=32, depth=6):
    layers = []
    for inputs in [1] + [width] * (depth - 1):
        layers += [conv(inputs, width, 3, padding=1, bias=False), *activation(width)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, CLASSES))


def mlps(width, depth, dropout=0.0):
    ours = MLP(INPUTS, CLASSES, width, depth, dropout=dropout)
    return ours, batch_norm_mlp(nn.SiLU, width, depth, dropout), (INPUTS,)


def by_hand(linear, width, depth):
    ours = stack(linear, lambda n: [BiasSELUNorm(n)], width, depth)
    return ours, batch_norm_mlp(nn.SELU, width, depth), (INPUTS,)


def cnns(width=32, side=28):
    theirs = cnn(nn.Conv2d, lambda n: [nn.BatchNorm2d(n), nn.ReLU(inplace=True)], width)
    return cnn(UnitConv2d, lambda n: [Normalized("relu", n)], width), theirs, (1, side, side)


def resnets():
    return resnet("ogive"), resnet("BatchNorm"), (1, 28, 28)


def channels_last(build):
    *models, shape = build()
    return *(model.to(memory_format=torch.channels_last) for model in models), shape


# BatchNorm cannot train on one sample, so the smallest batch is 2.
SIZES = [(*each, batch) for each in [(12, 32), (64, 64), (24, 96)] for batch in (2, 32, 128)]
NARROW = [(f"`MLP`, {d} × {w}", partial(mlps, w, d), batch) for d, w, batch in SIZES]
OTHERS = [
    ("`MLP`, 24 × 96, with dropout", partial(mlps, 96, 24, 0.1), 32),
    ("`MLP`, 8 × 64", partial(mlps, 64, 8), 4096),
    ("`MLP`, 16 × 256", partial(mlps, 256, 16), 64),
    ("`MLP`, 16 × 256", partial(mlps, 256, 16), 2048),
    ("`MLP`, 6 × 300", partial(mlps, 300, 6), 100),
    ("`MLP`, 4 × 1024", partial(mlps, 1024, 4), 2),
    ("`MLP`, 4 × 1024", partial(mlps, 1024, 4), 128),
    ("`MLP`, 4 × 1024", partial(mlps, 1024, 4), 1024),
    ("`nn.Linear` and `BiasSELUNorm`, 64 × 64", partial(by_hand, plain_linear, 64, 64), 64),
    ("`UnitLinear` and `BiasSELUNorm`, 64 × 64", partial(by_hand, UnitLinear, 64, 64), 64),
    ("plain CNN", cnns, 2),
    ("plain CNN", cnns, 64),
    ("plain CNN, channels last", partial(channels_last, cnns), 64),
    ("ResNet", resnets, 2),
    ("ResNet", resnets, 256),
    ("ResNet, channels last", partial(channels_last, resnets), 256),
]
# The networks above leave a GPU waiting for Python. These keep it busy.
LARGE = [
    ("`MLP`, 16 × 256", partial(mlps, 256, 16), 65536),
    ("`MLP`, 8 × 2048", partial(mlps, 2048, 8), 4096),
    ("wide CNN", partial(cnns, 128, 56), 128),
    ("wide CNN, channels last", partial(channels_last, partial(cnns, 128, 56)), 128),
    ("ResNet", resnets, 8192),
]


def step(model, optimizer, x, labels):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), labels).backward()
    optimizer.step()


def bytes_in_use(device):
    if device.type == "cuda":
        return torch.cuda.memory_allocated()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = type(
        "Info", (ctypes.Structure,), {"_fields_": [("n", ctypes.c_size_t * 10)]}
    )
    counts = mallinfo().n
    return counts[4] + counts[7]  # in blocks of their own, and in the heaps


def bytes_kept(model, x):
    gc.collect()
    before, loss = bytes_in_use(x.device), model(x).sum()
    kept = bytes_in_use(x.device) - before
    loss.backward()
    return kept


def in_cuda_graph(call):
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        call()
    with torch.cuda.graph(graph, stream=side):
        call()
    return lambda: (graph.replay(), call)  # the call holds the tensors


def steps(build, batch, device, compiled):
    """Calls that have run twice, by (side, way); and the two eager models, and their input."""
    torch.manual_seed(0)
    torch.compiler.reset()
    x = torch.randn(batch, *build()[2]).to(device)
    labels, calls, eager = torch.randint(CLASSES, (batch,)).to(device), {}, []
    for way in ["eager"] + ["compiled"] * compiled + ["graph"] * x.is_cuda:
        for side, model in zip(("ours", "theirs"), build(), strict=False):
            eager += [model.to(device)]
            adam = torch.optim.Adam(model.parameters(), 1e-5, fused=True, capturable=way == "graph")
            model = torch.compile(model, dynamic=False) if way == "compiled" else model
            call = partial(step, model, adam, x, labels)
            calls[side, way] = in_cuda_graph(call) if way == "graph" else call
    for call in [*calls.values()] * 2:
        call()
    return calls, eager[:2], x


def warm(*arguments):
    """Fill the compilers' caches on disk."""
    steps(*arguments)


def measure(build, batch, options):
    """The seconds for each of `steps`, and the bytes that each side keeps when eager."""
    calls, models, x = steps(build, batch, options.device, options.compiled)
    timing.settle_threads()
    clock = timing.event_clock if x.is_cuda else timing.wall_clock
    return timing.interleave(calls, clock, options.seconds), [bytes_kept(m, x) for m in models]


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--seconds", type=float, default=2, help="the least time for a network")
    add("--compiled", action="store_true", help="also time both sides compiled")
    add("--only", default="", help="run the networks with this in their name")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--warm", type=int, metavar="PROCESSES", help="first fill the compilers' caches at once")
    return parser.parse_args()


def main():
    options = parse()
    on_gpu = options.device == "cuda"
    cases = [each for each in NARROW + OTHERS + LARGE * on_gpu if options.only in each[0]]
    if options.warm:
        with timing.fresh_processes(options.warm, TORCHINDUCTOR_COMPILE_THREADS="1") as pool:
            for _, build, batch in cases:  # a failure comes up again below
                pool.submit(warm, build, batch, options.device, options.compiled)
    timing.settle_allocator()
    hardware = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} threads"
    print(f"torch {torch.__version__}, {hardware}\n")
    ratios = {"against eager": ("eager", "eager")}  # our way, and theirs
    if options.compiled:
        ratios |= {"against compiled": ("eager", "compiled"), "both compiled": ("compiled",) * 2}
    if on_gpu:
        ratios["both in a CUDA graph"] = ("graph", "graph")
    columns = ["batch", "our step, ms", *ratios, "our MB", "BatchNorm's MB"]
    print(f"| network | {' | '.join(columns)} |\n| --- |" + " --: |" * len(columns))
    narrow = []
    for case in cases:
        name, build, batch = case
        times, kept = measure(build, batch, options)
        gains = [times["theirs", other] / times["ours", own] for own, other in ratios.values()]
        narrow += [gains] * (case in NARROW)
        cells = 1000 * times["ours", "eager"], *gains, *(n / 1e6 for n in kept)
        print(f"| {name} | {batch} | {' | '.join(f'{n:.2f}' for n in cells)} |", flush=True)
    if narrow:
        means = ", ".join(f"{geometric_mean(each):.2f}" for each in zip(*narrow, strict=True))
        print(f"\nThe MLPs up to 96 wide, as geometric means: {means}\n")


if __name__ == "__main__":
    main()
