"""The comparisons of converted networks. They need timm, torchvision, opacus and mnist1d."""

import statistics

from benchmarks.training.run import Store
from benchmarks.training.search import RATES, SEEDS, Case, Start, search

NETWORKS = ("ResNet", "MobileNet", "DenseNet")
DATA = ("Fashion-MNIST", "MNIST-1D")


def from_scratch(network: str, data: str, batch: int, steps: int) -> Case:
    rate = 1e-2 if batch > 2 else 3e-3
    starts = {method: [Start({}, rate)] for method in ("BatchNorm", "GroupNorm", "SELU", "ogive")}
    title = f"{network}, {data}, batch {batch}"
    return Case(title, "zoo", {"network": network}, batch, steps, starts, data)


def fine_tuning() -> Case:
    starts = {
        "BatchNorm": [Start({}, 3e-3)],
        "GroupNorm": [Start({"groups": 32}, 1e-3)],
        "ogive": [Start({}, 3e-4)],
    }
    title, data = "pretrained ResNet-18, batch 4", "Fashion-MNIST, fewer to test"
    return Case(title, "zoo", {"network": "ResNet-18"}, 4, 250, starts, data)


def private(network: str) -> Case:
    starts = {method: [Start({}, 3e-2)] for method in ("Opacus's fixer", "ogive")}
    if network == "ResNet":  # timm starts a branch's last scale at 0, and the fixer resets it to 1
        starts["ogive"].append(Start({"reset_scales": True}, 3e-2))
    title, sizes = f"{network}, ε = 3", {"network": network}
    return Case(title, "zoo", sizes, 256, 80, starts, optimizer="private Adam")


CONVERTED = {
    "convert-32": [from_scratch(network, data, 32, 400) for data in DATA for network in NETWORKS],
    "convert-2": [from_scratch(network, data, 2, 1000) for data in DATA for network in NETWORKS],
    "convert-pretrained": [fine_tuning()],
    "convert-private": [private(network) for network in NETWORKS],
}


def cost_of_a_high_rate(store: Store, case: Case, method: str) -> float:
    """The points of test accuracy that are lost at three times the best rate."""
    best, results = search(store, case, method)
    higher = best._replace(rate=RATES[RATES.index(best.rate) + 1])
    at_higher = [store.result(case.run(method, higher, seed)) for seed in SEEDS]
    before, after = ([each.test_accuracy for each in runs] for runs in (results, at_higher))
    return statistics.mean(before) - statistics.mean(after)
