"""Every name of torch that ogive uses and that torch does not promise to keep.

Each says what it gains, and what happens in a torch that lacks it. A call then takes a slower route
through public names. Only a feature that has no such route raises an error.
"""

from __future__ import annotations

import functools
import operator
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.fx import Node

MISSING: list[str] = []


def _find(path: str, otherwise: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        MISSING.append(path.replace(":", "."))
        return otherwise


def _required(path: str, purpose: str) -> Any:
    return _find(path, lambda *args, **kwargs: _refuse(path.replace(":", "."), purpose))


def _refuse(name: str, purpose: str) -> NoReturn:
    raise RuntimeError(
        f"ogive needs {name} to {purpose}, and torch {torch.__version__} does not have it. "
        "Upgrade ogive, or install an earlier torch."
    )


def _has_all(owner: Any, *names: str) -> bool:
    lacking = [name for name in names if not hasattr(owner, name)]
    MISSING.extend(lacking)
    return not lacking


def _yes(*_: Any) -> bool:
    return True


# What is watching. If nothing is, a call skips the dispatcher, which is most of a small call's
# time. Each stand-in says that something is, so the call goes through our operator.

are_transforms_active = _find("torch._C:_are_functorch_transforms_active", _yes)
_dispatch_modes = _find("torch._C:_len_torch_dispatch_stack", _yes)
_has_function_mode = _find("torch._C:_is_torch_function_mode_enabled", _yes)
_is_tracing = _find("torch._C:_is_tracing", torch.jit.is_tracing)
_BEFORE_AUTOGRAD = _find("torch._C:DispatchKey.PreDispatch")
_AUTOGRAD = _find("torch._C:DispatchKey.AutogradFunctionality")
_is_included = _find("torch._C:_dispatch_tls_is_dispatch_key_included")
_is_excluded = _find("torch._C:_dispatch_tls_is_dispatch_key_excluded")
_HIDES_LEVEL = _find("torch.autograd.forward_ad:_current_level") is None


def is_eager() -> bool:
    """Whether nothing is watching or transforming torch's operations."""
    return not (
        are_transforms_active()
        or _dispatch_modes()
        or _is_tracing()
        or _HIDES_LEVEL
        or forward_ad._current_level >= 0
        or (_has_function_mode() and is_watched())
    )


def is_in_forward_mode() -> bool:
    return _HIDES_LEVEL or forward_ad._current_level >= 0


def is_watched() -> bool:
    """Whether a mode sees torch's operations, before autograd or after it."""
    if _is_included is None or _BEFORE_AUTOGRAD is None:
        return True
    return _is_included(_BEFORE_AUTOGRAD) or _dispatch_modes() > 0


def is_autograd_reached() -> bool:
    """Whether operators go through their autograd rules, as they do not in inference mode."""
    if _is_excluded is None or _AUTOGRAD is None:
        return not torch.is_inference_mode_enabled()
    return not _is_excluded(_AUTOGRAD)


# Our operator's rules. torch.library has no public rule for forward mode or for torch.func.grad.
# Without any of these, a call that is being watched runs as standard operators.

_known = len(MISSING)
is_forward_grad_enabled = _find("torch._C:_is_fwd_grad_enabled")
set_forward_grad_enabled = _find("torch.autograd.forward_ad:_set_fwd_grad_enabled")
OneLevelFunction = _find("torch.autograd.function:_SingleLevelFunction", torch.autograd.Function)
allowing_one_level = _find("torch._functorch.utils:enable_single_level_autograd_function")
below_autograd = _find("torch._C:_AutoDispatchBelowAutograd")
KEYS_BELOW_AUTOGRAD = _find("torch._C:_after_autograd_keyset")
remove_batch_dim = _find("torch:_remove_batch_dim")  # for grad(is_grads_batched=True)
add_batch_dim = _find("torch:_add_batch_dim")
_find("torch.fx.experimental.sym_node:SymNode.hint")
_find("torch.fx.experimental.sym_node:SymNode.expr")
HAS_OPERATOR_RULES = len(MISSING) == _known


def first_size(size: Any) -> int | None:
    """What a symbolic size was when it was first seen, or None if it depends on data."""
    hint: Any = size.node.hint if isinstance(size, torch.SymInt) else size
    return hint


def size_with_symbols_at(size: Any, value: int) -> int:
    if not isinstance(size, torch.SymInt):
        return size
    return int(size.node.expr.subs(dict.fromkeys(size.node.expr.free_symbols, value)))


# Lets a compiled graph check a size that depends on data. `bool` makes torch refuse such a size.
check_in_graph = _find("torch:_check", bool)


# Shortcuts, each of which saves a small call up to a few microseconds.


def bare_apply(function: Any) -> Callable[..., Any]:
    """A Function's `apply`, without the Python in which torch dispatches for torch.func."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def shorten_backward(function: Any, backward: Callable[..., Any]) -> None:
    """Let the engine call `backward` straight away. Only the class that torch made for our own
    `function` changes, and whatever does not call it gets `function.backward`."""
    if _has_all(function, "_backward_cls"):
        function._backward_cls.apply = backward


def shorten_call(overload: Any, shortcut: Callable[..., Any]) -> None:
    """Let a call of our own operator from Python, as in a compiled graph, try `shortcut` before
    the dispatcher. That gives None to decline."""
    if _has_all(overload, "_op"):
        dispatch = overload._op
        overload._op = lambda *args, **kwargs: (
            (not kwargs and shortcut(*args)) or dispatch(*args, **kwargs)
        )


_TensorGuards = _find("torch._C._dynamo.guards:TensorGuards")


def likeness_to(tensors: Sequence[Tensor] = ()) -> Callable[..., bool]:
    """A test that as many values are like these tensors in all but their entries. It may wrongly
    say no. It is Dynamo's own, and several times as fast as reading their attributes."""
    if not (tensors and _TensorGuards):
        return lambda *_: False
    return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def _public_empty(shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


# Inductor's own allocation, in half the time.
empty_on_cpu = _find("torch._C._dynamo.guards:_empty_strided_cpu", _public_empty)
empty_on_current_gpu = _find("torch._C._dynamo.guards:_empty_strided_cuda")
# The library that is linked to torch's OpenMP threads. Without it, kernels use our own pool.
LIBRARY_PATH = _find("torch._C:__file__")


@functools.cache
def cuda_state() -> tuple[Callable[[], int], Callable[[int], int]]:
    """How to ask for the current device, and for a device's stream, with no Python objects."""
    return (
        _find("torch._C:_cuda_getDevice", torch.cuda.current_device),
        _find(
            "torch._C:_cuda_getCurrentRawStream",
            lambda device: torch.cuda.current_stream(device).cuda_stream,
        ),
    )


# A unit layer that does not keep its input, which halves a network's memory. It has to call the
# user's hooks, and to notice a change in place. Without these, it keeps its input.

saved_tensors_hooks = _find("torch._C._autograd:_top_saved_tensors_default_hooks")
version = operator.attrgetter("_version")
CAN_RECOMPUTE = bool(saved_tensors_hooks and _find("torch:Tensor._version"))


# The inside of a module. A narrow MLP runs as one node if no layer has a hook, and otherwise, or
# if that cannot be told, layer by layer.

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = tuple(f"_global{name}" for name in _HOOKS)
PARAMETERS = "_parameters"
CAN_SEE_INTO_MODULES = _has_all(nn.Module(), PARAMETERS, *_HOOKS) and _has_all(
    nn.modules.module, *_GLOBAL_HOOKS
)
# Gains the batch norms of other libraries, for a prior on scales.
BatchNorm = _find(
    "torch.nn.modules.batchnorm:_BatchNorm",
    nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm,
)


def own_parameters(layer: nn.Module) -> dict[str, Any]:
    """Several times as fast as reading them as attributes, which a caller does for any it lacks."""
    return layer._parameters if CAN_SEE_INTO_MODULES else {}


def have_hooks(layers: Iterable[nn.Module]) -> bool:
    """Whether a call of any of them runs a hook of its own."""
    if not CAN_SEE_INTO_MODULES:
        return any(v for each in layers for k, v in vars(each).items() if "hooks" in k)
    return any(getattr(each, name) for each in layers for name in _HOOKS)


def are_bare(insides: Sequence[dict[str, Any]]) -> bool:
    """Whether a call of each module with these `vars` is a call of its class's `forward`, and no
    more. If so, each has its parameters under `PARAMETERS`."""
    if not CAN_SEE_INTO_MODULES or any(getattr(nn.modules.module, n) for n in _GLOBAL_HOOKS):
        return False
    is_patched = any("forward" in each for each in insides)
    return not (is_patched or any(each[name] for each in insides for name in _HOOKS))


# Features that torch offers no public way to build.

tree_leaves = _required("torch.utils._pytree:tree_leaves", "find tensors in containers")
tree_map_only = _required("torch.utils._pytree:tree_map_only", "find tensors in containers")

_READING = "read torch code as a formula"
without_subclass_functions = _required("torch._C:DisableTorchFunctionSubclass", _READING)
with_subclass_functions = _required("torch._C:_EnableTorchFunction", _READING)
tensor_without_data = _required("torch:Tensor._make_wrapper_subclass", _READING)


def _attribute(owner: str, name: str, purpose: str) -> Callable[[Any], Any]:
    """Reads what only instances have."""

    def read(value: Any) -> Any:
        if not hasattr(value, name):
            _refuse(f"{owner}.{name}", purpose)
        return getattr(value, name)

    return read


schema = _attribute("OpOverload", "_schema", _READING)
outputs_of_function = _attribute("torch.autograd.graph.Node", "_input_metadata", _READING)


def set_per_sample_gradients(expanded_weight: Tensor, gradients: Tensor) -> None:
    home = "torch.nn.utils._expanded_weights.expanded_weights_utils"
    store = _required(f"{home}:set_grad_sample_if_exists", "fill in an expanded weight's gradients")
    store(expanded_weight, lambda _: gradients)


# From a traced tensor back to the model's weights, so that an ONNX graph holds moments as
# constants. These raise AttributeError if torch has changed, and the moments stay in the graph.

_without_modes = _find("torch.utils._python_dispatch:_disable_current_modes")
_without_functions = _find("torch._C:DisableTorchFunction")


def untraced(compute: Callable[[], Any]) -> Any:
    if not (_without_modes and _without_functions):
        raise AttributeError("torch's tracers cannot be paused")
    with _without_modes(), _without_functions():
        return compute()


def origin(tensor: Any, mode: Any) -> tuple[Node, dict[Node, Tensor]]:
    """The tensor's node in the graph so far, and the real tensors behind the model's state."""
    converter, traced = tensor.fake_mode.fake_tensor_converter.meta_converter, mode.tracer
    inputs = {id(each.fake) for each in tensor.fake_mode.shape_env.tracked_fakes}
    sources = {}
    for real, number in converter.describer.lookup_tensor.items():
        fake = converter.tensor_memo.get(number)
        is_state = (
            fake is not None and id(fake) not in inputs and type(real) in (Tensor, nn.Parameter)
        )
        if is_state and fake in traced.tensor_tracker:
            sources[traced.tensor_tracker[fake].proxy.node] = real
    return traced.tensor_tracker[tensor].proxy.node, sources
