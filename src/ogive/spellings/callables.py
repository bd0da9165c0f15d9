"""What has no formula's signature: the libraries' own functions, and modules."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from ogive.graph.node import Node, TraceError, var
from ogive.memo import recent

if TYPE_CHECKING:
    from ogive.formulas import Formula

Function = Callable[..., Any]
_LIBRARIES = frozenset({"torch", "jax", "numpy", "scipy"})
_Argument = inspect.Parameter


def formula_for(function: Function, trace: Callable[..., Formula[...]], **options: Any) -> Any:
    """`trace(function, **options)`, for any callable. A built-in gives our own version of it."""
    if _is_torch_module(function):
        formula = _from_module(function, functools.partial(trace, **options))
    elif not is_built_in(function):
        _require_no_state(function)
        return trace(function, **options)
    elif options or not _is_constant(function):
        formula = trace(with_inputs_only(function), **options)
    else:
        formula = _remembered(trace, function)
    if options or not formula.is_unary:
        return formula
    return _catalogue().get(formula.inline(var(0), {}), formula)


def without_flags(signature: inspect.Signature) -> inspect.Signature:
    """The signature without settings such as `inplace=False`, which keep their defaults."""

    def is_flag(argument: _Argument) -> bool:
        name, default = argument.name, argument.default
        is_axis = name in ("dim", "axis") and type(default) is int and default == -1
        return (
            is_axis or (name, type(default)) == ("inplace", bool) or isinstance(default, str | None)
        )

    arguments = enumerate(signature.parameters.values())
    return inspect.Signature([each for i, each in arguments if not i or not is_flag(each)])


def is_built_in(function: Function) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    owner = getattr(function, "__objclass__", function)
    if inspect.isbuiltin(function) and function.__name__ == "apply":  # it names no module
        owner = type(_class_of(function))
    package = (getattr(owner, "__module__", None) or "").partition(".")[0]
    return package in _LIBRARIES or isinstance(function, np.ufunc)


def _class_of(function: Function) -> type | None:
    """That of a class method, such as a torch Function's `apply`."""
    owner = getattr(function, "__self__", None)
    return owner if isinstance(owner, type) else None


def with_inputs_only(function: Function) -> Function:
    """A function of the arguments that this one requires."""
    names = ["x", *_required(function)[1:]]
    names = names if "x" not in names[1:] else _required(function)

    def call(x: Any, /, **others: Any) -> Any:
        return function(x, *(others[name] for name in names[1:]))

    named = function.func if isinstance(function, functools.partial) else function
    named = _class_of(named) or named
    call.__name__ = getattr(named, "__name__", type(named).__name__)
    call.__module__ = getattr(named, "__module__", None) or "__main__"
    arguments = [_Argument(name, _Argument.POSITIONAL_OR_KEYWORD) for name in names]
    call.__signature__ = inspect.Signature(arguments)  # type: ignore[attr-defined]
    return call


def _required(function: Function) -> list[str]:
    if isinstance(function, np.ufunc):
        return ["x", "y", "z"][: function.nin]
    try:
        signature = inspect.signature(function.forward if _is_torch_module(function) else function)  # type: ignore[attr-defined]
    except ValueError:  # it is written in C
        return []
    arguments = signature.parameters.values()
    return [a.name for a in arguments if a.default is a.empty and a.kind < a.VAR_POSITIONAL]


def _is_constant(function: Function) -> bool:
    """Whether its library has it under its name, so that it holds nothing of the user's."""
    home = sys.modules.get(getattr(function, "__module__", None) or "")
    return getattr(home, getattr(function, "__name__", ""), None) is function


@recent
def _remembered(trace: Callable[..., Formula[...]], function: Function) -> Formula[...]:
    return trace(with_inputs_only(function))


def _is_torch_module(function: Function) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(function, torch.nn.Module)


def _from_module(module: Any, trace: Callable[[Function], Formula[...]]) -> Formula[...]:
    from ogive.frameworks.torch.private import have_hooks

    if names := [name for name, _ in module.named_parameters()]:
        _refuse_parameters(module, f"the parameters {', '.join(names)}")
    if have_hooks(module.modules()):
        _refuse(module, "it has hooks, which a formula would not call. Remove them first")
    own = copy.deepcopy(module)
    formula, in_training = (trace(with_inputs_only(own.train(mode))) for mode in (False, True))
    if formula != in_training:
        _refuse_modes(module)
    return formula


def _require_no_state(function: Any) -> None:
    """Flax's and Equinox's modules are trees of their parameters."""
    jax = sys.modules.get("jax")
    if jax is None or inspect.isroutine(function):
        return
    if any(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(function)):
        _refuse_parameters(function, "parameters")
    if hasattr(function, "deterministic") or hasattr(function, "inference"):
        _refuse_modes(function)


def _refuse(module: Any, why: str) -> NoReturn:
    raise TraceError(f"cannot trace {type(module).__name__}: {why}.")


def _refuse_parameters(module: Any, which: str) -> NoReturn:
    _refuse(
        module,
        f"it has {which}, which would become constants. Write its forward as a function that "
        "takes them as arguments with defaults, and let a layer learn them",
    )


def _refuse_modes(module: Any) -> NoReturn:
    _refuse(
        module, "it computes something else in training, or keeps state. Write it as a function"
    )


@functools.cache
def _catalogue() -> dict[Node, Formula[...]]:
    """Our functions by their graphs at their defaults. Of equals, the simplest one is kept."""
    from ogive.catalogue import get, names

    found: dict[Node, Formula[...]] = {var(0): get("identity")}
    for f in sorted(map(get, names()), key=lambda f: len(f.defaults)):
        if f.is_unary:
            found.setdefault(f(var(0)), f)
    return found
