"""How long AOTInductor takes on an exported block, beside BatchNorm with torch's own activation.

    python -m benchmarks.export [--features 4] [--deployment] [names]

Times are processor seconds, the C++ compiler's included. The first compilation of a process also
builds headers, so one comes before the others and is not counted.
"""

import argparse
import os
import tempfile

import torch
from torch import nn

import ogive.torch as ogt

# Each gives ours and its peer, for a number of features.
CASES = {
    "gelu": lambda n: ([nn.BatchNorm1d(n), ogt.Activation("gelu")], [nn.BatchNorm1d(n), nn.GELU()]),
    "BiasReluNorm": lambda n: ([ogt.BiasReluNorm(n)], [nn.BatchNorm1d(n), nn.ReLU()]),
    "BiasSELUNorm": lambda n: ([ogt.BiasSELUNorm(n)], [nn.BatchNorm1d(n), nn.SELU()]),
    "Normalized-silu": lambda n: ([ogt.Normalized("silu", n)], [nn.BatchNorm1d(n), nn.SiLU()]),
}


def processor_time():
    return sum(os.times()[:4])


def measure(layers, features, folder, for_deployment=False):
    """The graph's nodes, and the seconds that AOTInductor takes on it."""
    model = nn.Sequential(nn.Linear(features, features), *layers).eval()
    x = torch.randn(8, features)
    with torch.inference_mode(for_deployment):
        exported = torch.export.export(model, (x,))
    start = processor_time()
    package = torch._inductor.aoti_compile_and_package(exported, package_path=f"{folder}/model.pt2")
    seconds = processor_time() - start
    torch.testing.assert_close(torch._inductor.aoti_load_package(package)(x), model(x))
    return len(exported.graph.nodes), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--features", type=int, default=4)
    parser.add_argument("--deployment", action="store_true", help="export under inference_mode")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
        measure([nn.Tanh()], options.features, folder)
        print("| Layer | Nodes | Seconds | With built-ins | Ratio |\n" + "| --- " * 5 + "|")
        for name in options.names:
            (nodes, ours), (_, theirs) = (
                measure(layers, options.features, folder, options.deployment)
                for layers in CASES[name](options.features)
            )
            print(
                f"| {name} | {nodes} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
