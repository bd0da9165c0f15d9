"""What `ogive.torch.swap` does to pretrained models: outputs, memory and training-step time.

Not part of the tests. It needs `transformers` and `timm`, and downloads both models:

    python -m benchmarks.real_models
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import timm
import torch
import transformers
from torch import Tensor, nn

import ogive.torch


@dataclass(frozen=True)
class Task:
    """A model, a batch, and a class for each row of the logits."""

    name: str
    model: nn.Module
    inputs: Tensor
    targets: Tensor
    logits: Callable[[nn.Module, Tensor], Tensor]

    def loss(self, model: nn.Module) -> Tensor:
        return nn.functional.cross_entropy(self.logits(model, self.inputs), self.targets)


def distilgpt2() -> Task:
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokens = torch.randint(model.config.vocab_size, (4, 129))

    def logits(model: nn.Module, inputs: Tensor) -> Tensor:
        return model(inputs, use_cache=False).logits.flatten(0, 1)

    return Task(name, model, tokens[:, :-1], tokens[:, 1:].flatten(), logits)


def resnet18() -> Task:
    name = "timm/resnet18.a1_in1k"
    model = timm.create_model(f"hf_hub:{name}", pretrained=True)
    images, labels = torch.randn(16, 3, 224, 224), torch.randint(1000, (16,))
    return Task(name, model, images, labels, lambda model, inputs: model(inputs))


def variants(model: nn.Module) -> dict[str, nn.Module]:
    """The model as it came, and swapped in each way that makes a difference to it."""
    models = {"original": model}
    has_inplace = any(getattr(module, "inplace", False) for module in model.modules())
    for keep_inplace in (True, False) if has_inplace else (True,):
        swapped = copy.deepcopy(model)
        count = len(ogive.torch.swap(swapped, keep_inplace=keep_inplace))
        models[f"{count} swapped" + ("" if keep_inplace else ", keep_inplace=False")] = swapped
    return models


def saved_megabytes(task: Task, model: nn.Module) -> float:
    """What autograd keeps for the backward pass, parameters aside, each storage counted once."""
    storages = {}

    def record(tensor: Tensor) -> Any:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        task.loss(model.train())
    for parameter in model.parameters():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values()) / 1e6


def step_milliseconds(task: Task, models: dict[str, nn.Module], steps: int) -> dict[str, float]:
    """The median time of an SGD step. The models take turns, after one warm-up step each."""
    optimizers = {name: torch.optim.SGD(m.parameters(), lr=1e-5) for name, m in models.items()}
    seconds: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(1 + steps):
        for name, model in models.items():
            start = time.perf_counter()
            task.loss(model.train()).backward()
            optimizers[name].step()
            optimizers[name].zero_grad()
            seconds[name].append(time.perf_counter() - start)
    return {name: 1e3 * statistics.median(times[1:]) for name, times in seconds.items()}


def report(task: Task, steps: int) -> None:
    models = variants(task.model.eval())
    with torch.no_grad():
        logits = {name: task.logits(model, task.inputs) for name, model in models.items()}
    expected = logits["original"]
    errors = {
        name: (got - expected).abs().max() / expected.abs().max() for name, got in logits.items()
    }
    memory = {name: saved_megabytes(task, model) for name, model in models.items()}
    times = step_milliseconds(task, models, steps) if steps else {}
    for name in models:
        step = f"{times[name]:.0f}" if times else "not timed"
        print(f"| {task.name} | {name} | {errors[name]:.1e} | {memory[name]:.0f} | {step} |")
    if not all(error < 1e-4 for error in errors.values()):
        raise SystemExit(f"The outputs of {task.name} disagree after the swap.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=7, help="timed steps a model; 0 for none")
    steps = parser.parse_args().steps
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    print("| model | activations | logit difference | saved, MB | step, ms |")
    print("| --- | --- | --- | --- | --- |")
    for load in (distilgpt2, resnet18):
        report(load(), steps)


if __name__ == "__main__":
    main()
