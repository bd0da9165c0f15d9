"""Watches one batch go forward and backward through a copy of a model."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ogive.frameworks.torch.private import tree_leaves, tree_map_only
from ogive.layers.report import LayerStats, Report
from ogive.torch.activations import Normalized
from ogive.torch.networks import Residual

_VALUES_TO_JUDGE_A_CHANNEL = 16  # with fewer, sampling noise would look like a fault


def probe(
    model: nn.Module,
    batch: Any,
    *more_inputs: Any,
    loss: Callable[[Any], Tensor] | None = None,
    tolerance: float = 0.65,
    **keyword_inputs: Any,
) -> Report:
    """Each layer's mean, standard deviation and gradient size in `model(batch, ...)`.

    Print the report, or call its `plot`. Its `first_off` is the first `Normalized` layer whose
    input is far from standard normal: a typical channel's mean, or the log of its std, is beyond
    `tolerance`. It runs a copy of the model, in the mode that the model is in, so parameters,
    buffers, gradients and the random state stay as they were.

    `loss` takes the model's output to the number to differentiate. Without it, standard normal
    noise goes backward from the output, or from before the last layer while that is still zero.
    """
    with (
        torch.random.fork_rng(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.compiler.set_stance("force_eager"),  # compiled code would skip the hooks
    ):
        args, kwargs = tree_map_only(Tensor, _tracked, ((batch, *more_inputs), keyword_inputs))
        recorder = _Recorder(_trainable_copy(model))
        recorder.backward(recorder.forward(args, kwargs), loss)
    return Report(tuple(recorder.layers), tolerance)


class _Recorder:
    """Records each call of a module that calls no other, and of a `Residual`."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.layers: list[LayerStats] = []
        self.outputs: list[Tensor] = []
        self.open_calls: list[tuple[int, dict[str, float]]] = []

    def forward(self, args: Any, kwargs: Any) -> Any:
        hooks = []
        for name, module in self.model.named_modules():
            if "parametrizations" not in name.split(".") and not _is_scripted(module):
                leave = functools.partial(self._leave, name or type(module).__name__)
                hooks.append(module.register_forward_pre_hook(self._enter, with_kwargs=True))
                hooks.append(module.register_forward_hook(leave))
        output = self.model(*args, **kwargs)
        for hook in hooks:  # or checkpointing would record its second pass too
            hook.remove()
        if not self.layers:
            raise ValueError(
                "No layer of this model returned a floating-point tensor that a hook could see. "
                "If it is TorchScript, probe the model that it was made from."
            )
        return output

    def backward(self, output: Any, loss: Callable[[Any], Tensor] | None) -> None:
        tracked = [tensor for tensor in self.outputs if tensor.requires_grad]
        if loss is not None:  # `backward` would also reach the parameters that `loss` closes over
            torch.autograd.grad(loss(output), tracked, allow_unused=True)
            return
        ends = [tensor for tensor in _floats(output) if tensor.requires_grad]
        if not any(end.any() for end in ends):  # a zero head, or an output that is no tensor
            ends += [tensor for tensor in tracked if tensor.any()][-1:]
        if ends:
            torch.autograd.backward(ends, [torch.randn_like(end) for end in ends])

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        about_input = {}
        if isinstance(module, Normalized):
            about_input = _input_stats(next(_floats((args, kwargs))), module.axis)
        self.open_calls.append((len(self.layers), about_input))

    def _leave(self, name: str, module: nn.Module, args: Any, output: Any) -> Any:
        layers_before, about_input = self.open_calls.pop()
        tensor = next(_floats(output), None)
        is_container = len(self.layers) > layers_before and not isinstance(module, Residual)
        if tensor is None or is_container:
            return output
        if tensor.requires_grad:
            tensor.register_hook(functools.partial(self._keep_gradient, len(self.layers)))
        mean, std = _mean_and_std(tensor)
        self.layers.append(LayerStats(name, type(module).__name__, mean, std, **about_input))
        self.outputs.append(tensor)
        # A later in-place operation on a view would drop the hook.
        return tree_map_only(Tensor, lambda leaf: leaf.clone() if leaf is tensor else leaf, output)

    def _keep_gradient(self, index: int, gradient: Tensor | None) -> None:
        if gradient is not None:
            size = _root_mean_square(gradient.cpu().double())
            self.layers[index] = dataclasses.replace(self.layers[index], gradient=size)


def _input_stats(x: Tensor, axis: int) -> dict[str, float]:
    channels = x.detach().cpu().double().movedim(axis, 0).reshape(x.shape[axis], -1)
    if channels.shape[1] < _VALUES_TO_JUDGE_A_CHANNEL:
        channels = channels.reshape(1, -1)
    stds, means = torch.std_mean(channels, dim=1, correction=0)
    mean, std = _mean_and_std(x)
    return {
        "input_mean": mean,
        "input_std": std,
        "mean_error": _root_mean_square(means),
        "std_error": _root_mean_square(stds.log()),
    }


def _mean_and_std(x: Tensor) -> tuple[float, float]:
    std, mean = torch.std_mean(x.detach().cpu().double(), correction=0)
    return mean.item(), std.item()


def _root_mean_square(x: Tensor) -> float:
    return x.square().mean().sqrt().item()


def _floats(tree: Any) -> Iterator[Tensor]:
    for leaf in tree_leaves(tree):
        if dataclasses.is_dataclass(leaf):
            yield from _floats(vars(leaf))
        elif isinstance(leaf, Tensor) and leaf.is_floating_point():
            yield leaf


def _is_scripted(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule)  # it takes no hooks


def _tracked(x: Tensor) -> Tensor:
    """A copy that takes gradients, and that the model may change in place."""
    return x.detach().clone().requires_grad_(x.is_floating_point()).clone()


@torch.no_grad()
def _trainable_copy(model: nn.Module) -> nn.Module:
    # deepcopy refuses lazy buffers, and computed tensors such as pruning and weight_norm keep.
    copies: dict[int, Any] = {}
    for module in model.modules():
        for value in (*vars(module).values(), *module.buffers(recurse=False)):
            if isinstance(value, nn.UninitializedBuffer):
                where: dict[str, Any] = {"device": value.device, "dtype": value.dtype}
                copies[id(value)] = nn.UninitializedBuffer(**where)
            elif isinstance(value, Tensor) and not value.is_leaf:
                copies[id(value)] = value.clone()
    twin = copy.deepcopy(model, copies)
    for parameter in twin.parameters():
        parameter.requires_grad = parameter.dtype.is_floating_point or parameter.dtype.is_complex
    return twin
