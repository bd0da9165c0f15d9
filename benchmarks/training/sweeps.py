"""The runs behind the defaults: one change at a time, at fixed rates."""

import statistics
from typing import NamedTuple

from benchmarks.training.cases import CASES, mlp
from benchmarks.training.run import Store
from benchmarks.training.search import SEEDS, Case, Options, Start

SMALL_MLP = mlp(depth=100, width=64, batch=64, steps=500, starts={})


class Sweep(NamedTuple):
    case: Case
    rates: tuple[float, ...]
    seeds: tuple[int, ...]
    variants: dict[str, tuple[str, Options]]  # a label, to a method and its options

    def accuracies(self, store: Store, label: str) -> list[float]:
        """At each rate, the mean validation accuracy over the seeds."""
        method, options = self.variants[label]
        return [
            statistics.mean(
                store.result(self.case.run(method, Start(options, rate), seed)).validation_accuracy
                for seed in self.seeds
            )
            for rate in self.rates
        ]


SWEEPS = {
    "rates": Sweep(
        SMALL_MLP,
        (3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1),
        SEEDS[:1],
        {
            "ogive": ("ogive", {}),
            "ogive, init_norm=1": ("ogive", {"long_rows": False}),
            "ogive, init_norm=1, centred": ("ogive", {"long_rows": False, "centre": True}),
            "BatchNorm": ("BatchNorm", {"f": "selu", "start": "orthogonal"}),
            "LayerNorm, large init_norm": ("LayerNorm", {"f": "selu", "start": "large init_norm"}),
        },
    ),
    "mlp-defaults": Sweep(
        SMALL_MLP,
        (3e-3, 1e-2, 3e-2),
        SEEDS[:1],
        {"default: silu, ζ = 1.5": ("ogive", {}), "centred": ("ogive", {"centre": True})}
        | {f"ζ = {zeta:g}": ("ogive", {"zeta": zeta}) for zeta in (1.2, 3.0, 5.0)}
        | {f: ("ogive", {"f": f}) for f in ("softplus", "relu", "selu", "tanh")},
    ),
    "resnet-defaults": Sweep(
        CASES["resnet-64"],
        (1e-2, 3e-2),
        SEEDS,
        {
            "relu": ("ogive", {"f": "relu"}),
            "relu, centred": ("ogive", {"f": "relu", "centre": True}),
            "relu, replicated borders": ("ogive", {"f": "relu", "padding_mode": "replicate"}),
            "silu": ("ogive", {"f": "silu"}),
        },
    ),
}
