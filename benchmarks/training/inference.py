"""Times folded networks beside the same ones with BatchNorm, after torch has folded that.

It needs torchvision, onnxscript and onnxruntime.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import onnxruntime
import torch
import torchvision
from torch.fx.experimental.optimization import fuse

from ogive.torch import convert, fold

NETWORKS = ["resnet18", "mobilenet_v2", "efficientnet_b0"]
ROUNDS = 21


def variants(name: str, x: torch.Tensor) -> list[torch.nn.Module]:
    """With BatchNorm, converted when trained, and converted when fresh."""
    fresh = torchvision.models.get_model(name)
    trained = copy.deepcopy(fresh)
    for module in trained.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None  # so that one batch sets the statistics
    trained(x)
    theirs = fuse(trained.eval())
    convert(trained, x)
    convert(fresh, x)
    return [theirs, fold(trained), fold(fresh)]


def milliseconds(calls: list[Callable[[], Any]]) -> list[float]:
    """The median of each, taken in turns."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, own in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            own.append(1e3 * (time.perf_counter() - start))
    return [statistics.median(each) for each in times]


def in_onnx(model: torch.nn.Module, x: torch.Tensor) -> tuple[Callable[[], Any], int]:
    program = torch.onnx.export(model, (x,), input_names=["x"], verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
    return lambda: session.run(None, {"x": x.numpy()}), len(program.model.graph)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=NETWORKS)
    parser.add_argument("--onnx", action="store_true", help="run exports in ONNX Runtime")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| ms for one image | BatchNorm, folded | trained, folded | fresh, folded |")
    print("| --- | --: | --: | --: |")
    for name in options.networks:
        x = torch.randn(1, 3, 224, 224)
        models = variants(name, torch.randn(4, 3, 96, 96))
        calls, notes = [lambda m=m, x=x: m(x) for m in models], [""] * len(models)
        if options.onnx:
            exports = [in_onnx(model, x) for model in models]
            calls, notes = [call for call, _ in exports], [f" ({n} nodes)" for _, n in exports]
        cells = (f"{ms:.1f}{note}" for ms, note in zip(milliseconds(calls), notes, strict=True))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
