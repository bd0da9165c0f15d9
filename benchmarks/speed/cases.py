"""What is timed: the cases of each suite, in a representative or a full selection."""

from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import chain, product

import numpy as np

import ogive as og
from benchmarks.speed.blocks import BLOCKS

# For each size, the shapes of rows × channels and of N × C × H × W.
SIZES = {
    "8K": ((64, 128), (4, 32, 8, 8)),
    "0.5M": ((2048, 256), (32, 64, 16, 16)),
    "2M": ((8191, 260), (37, 67, 29, 29)),
    "13M": ((100_000, 128), (64, 64, 56, 56)),
    "17M": ((16384, 1024), (64, 256, 32, 32)),
    "67M": ((65536, 1024), (64, 256, 64, 64)),
}
IMAGES = ("nchw", "channels-last")

FORMULAS = [name for name in og.names() if og.get(name).is_unary and name not in BLOCKS]
REPRESENTATIVE = ["relu", "hard_swish", "tanh", "selu", "silu", "gelu", "mish", "snake"]
NORMALIZED = ["relu", "selu", "gelu", "silu", "mish"]
LEARNED = ["prelu", "snake", "xielu", "srelu", "star_relu", "tlu", "snake_beta", "apl", "rational"]
GATED = ["swiglu", "geglu", "reglu", "glu"]
ALONG_ROWS = ["softmax", "log_softmax", "sparsemax", "entmax15", "k_sparse", "maxout"]

# Passed in each call. At their defaults apl is relu, and soft_exponential is the identity.
ARGUMENTS = {
    "apl": {"a": (0.2, -0.1), "b": (-1.0, 1.0)},
    "soft_exponential": {"alpha": 0.5},
    "k_sparse": {"k": 16},
    "maxout": {"pieces": 4},
}


@dataclass(frozen=True)
class Case:
    suite: str
    kind: str  # function, layer, normalized, gated, packed, rows or block
    function: str
    library: str
    backward: bool
    size: str
    shape: tuple[int, ...]
    layout: str
    dtype: str
    device: str
    compiled_peers: bool
    interfaces: tuple[str, ...]  # torch has two, timed in the same run

    @property
    def arguments(self):
        return ARGUMENTS.get(self.function, {})

    @property
    def formula(self):
        function = og.get(self.function)
        return function.formula if self.kind in ("gated", "packed") else function

    @property
    def parameters(self):
        return {**self.formula.defaults, **self.arguments}

    @property
    def arrays(self):
        """How many go in, and how many come out."""
        if self.kind == "block":
            ours = BLOCKS[self.function].ours
            return len(ours.inputs), ours.outputs or 1
        return 1 + (self.kind == "gated"), 1

    def cotangents(self, shape):
        return [noise(tuple(shape), 8 + i) for i in range(self.arrays[1])]

    def inputs(self):
        """The input arrays in float32, contiguous, with channels on axis 1."""
        x = noise(self.shape, 0)
        if self.kind == "normalized":  # so that BatchNorm's result can be checked against ours
            axes = (0, *range(2, x.ndim))
            mean, std = (f(x, axes, np.float64, keepdims=True) for f in (np.mean, np.std))
            return [(x - mean.astype(x.dtype)) / std.astype(x.dtype)]
        if self.function == "inv_softplus":
            return [np.abs(x) + 0.1]
        return [noise(self.shape, i) for i in range(self.arrays[0])]


@lru_cache(maxsize=8)
def noise(shape, seed):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def grid(
    suite,
    kind,
    functions,
    sizes,
    *,
    device,
    libraries=("numpy", "torch", "jax"),
    layouts=("rows",),
    dtypes=("float32",),
    passes=(False, True),
    compiled=True,
):
    for size, layout, dtype, library, function, backward in product(
        sizes, layouts, dtypes, libraries, functions, passes
    ):
        beyond_numpy = backward or dtype == "bfloat16" or kind in ("layer", "normalized", "block")
        if (library == "numpy" and beyond_numpy) or (library == "jax" and layout == "strided"):
            continue
        compiles = compiled and library == "torch"
        interfaces = ("torch", "compile") if compiles and kind != "block" else (library,)
        where = (size, SIZES[size][layout in IMAGES], layout, dtype, device)
        yield Case(suite, kind, function, library, backward, *where, compiles, interfaces)


def _representative_on_cpu():
    """The table of docs/speed.md: a few functions of each kind, with both passes where they can."""
    cases = partial(grid, sizes=["0.5M", "2M", "13M"], device="cpu")
    for case in chain(
        cases("elementwise", "function", REPRESENTATIVE),
        cases("normalized", "normalized", ["relu", "selu", "silu"], layouts=["rows", "nchw"]),
        cases("gated", "gated", GATED[:2]),
        cases("blocks", "block", BLOCKS),
        cases("rows", "rows", ["softmax", "log_softmax"]),
        _small(NORMALIZED),
    ):
        if case.backward or case.library == "numpy":
            yield replace(case, interfaces=(case.library,))


def _everything_on_cpu():
    cases, sizes = partial(grid, device="cpu"), ["0.5M", "2M", "13M"]
    yield from cases("elementwise", "function", FORMULAS, sizes)
    yield from cases("normalized", "normalized", NORMALIZED, sizes, layouts=["rows", *IMAGES])
    yield from cases("layers", "layer", LEARNED, sizes, layouts=["rows", "nchw"])
    for kind in ("gated", "packed"):
        yield from cases("gated", kind, GATED, sizes)
    yield from cases("rows", "rows", ALONG_ROWS, sizes)
    yield from cases("blocks", "block", BLOCKS, sizes, passes=[True])
    yield from _small(NORMALIZED)
    for kind, functions in (("function", REPRESENTATIVE), ("normalized", ["selu"])):
        yield from cases("layouts", kind, functions, ["2M"], layouts=["strided", "channels-last"])
        yield from cases("layouts", kind, functions, ["2M"], dtypes=["float64", "bfloat16"])


def _small(normalized):
    from benchmarks.speed.torch_rivals import BUILT_IN

    cases = partial(grid, device="cpu", libraries=["torch"], passes=[True], compiled=False)
    yield from cases("small", "function", sorted(set(BUILT_IN) & set(FORMULAS)), ["8K"])
    yield from cases("small", "normalized", normalized, ["8K"])


def _on_gpu(full):
    cases = partial(
        grid,
        device="cuda",
        passes=[True],
        libraries=["torch", "jax"] if full else ["torch"],
        dtypes=["float32", "bfloat16"],
    )
    sizes, few = (["17M", "67M"], None) if full else (["17M"], 2)
    yield from cases("elementwise", "function", FORMULAS if full else REPRESENTATIVE, sizes)
    layouts = ["rows", *IMAGES]
    yield from cases("normalized", "normalized", NORMALIZED[:few], sizes, layouts=layouts)
    yield from cases("layers", "layer", LEARNED[:few], sizes)
    for kind in ("gated", "packed"):
        yield from cases("gated", kind, GATED[:few], sizes)
    if full:
        yield from cases("blocks", "block", BLOCKS, sizes[:1], dtypes=["float32"])
        dense = [name for name in ALONG_ROWS if name not in ("sparsemax", "entmax15")]
        yield from cases("rows", "rows", dense, sizes[:1], dtypes=["float32"])
        yield from cases("layouts", "function", ["gelu"], sizes, layouts=["strided"])
    else:
        yield from cases("elementwise", "function", ["gelu", "snake"], ["67M"])
        yield from cases("normalized", "normalized", ["gelu"], ["67M"])
        yield from cases("elementwise", "function", ["gelu", "mish"], sizes, libraries=["jax"])


def select(options):
    """The cases that pass the command line's filters."""
    if options.device == "cuda":
        cases = _on_gpu(options.full)
    else:
        cases = _everything_on_cpu() if options.full else _representative_on_cpu()
    for case in cases:
        filters = ("suite", "function", "size", "layout", "dtype")
        if not all(_allows(getattr(options, name), getattr(case, name)) for name in filters):
            continue
        interfaces = tuple(each for each in case.interfaces if _allows(options.interface, each))
        if interfaces and _allows(options.passes, "backward" if case.backward else "forward"):
            compiled = case.compiled_peers and options.compiled_peers
            yield replace(case, interfaces=interfaces, compiled_peers=compiled)


def _allows(wanted, value):
    return wanted is None or value in wanted
