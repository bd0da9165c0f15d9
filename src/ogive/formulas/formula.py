"""A formula: a traced scalar function with named parameters, callable on any library's arrays."""

from __future__ import annotations

import functools
import inspect
import math
import re
import secrets
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Generic, NoReturn, ParamSpec, Self, TypeAlias, TypeVar

from ogive import frameworks
from ogive.formulas import parameters
from ogive.formulas.parameters import Default, Symbols, Variant
from ogive.formulas.saving import KerasConfig
from ogive.frameworks.views import SAME, View
from ogive.graph import kinks, ops
from ogive.graph.calls import trusting
from ogive.graph.derivatives import derivative
from ogive.graph.node import Node, TraceError, make, var
from ogive.graph.pieces import U
from ogive.graph.program import Family, Program, program
from ogive.graph.trace import trace
from ogive.graph.walk import (
    Definition,
    Listing,
    definitions,
    digest,
    flatten,
    substitute,
    unflatten,
)
from ogive.memo import Memo, Registry

Real: TypeAlias = Any  # a number, an array of any library, or a symbol
Domains: TypeAlias = Mapping[str, tuple[float, float]]
P = ParamSpec("P")
T = TypeVar("T")


class _Graphs(dict[Variant, Node]):
    """A formula's graph for each set of lengths of its lists."""


_by_handle: Registry[Formula[...]] = Registry()
_graphs_by_key: Registry[_Graphs] = Registry()


class Formula(KerasConfig, Generic[P]):
    """An elementwise function of x and some parameters. Make one with `ogive.activation`.

    Attributes:
        name: What it is called.
        defaults: Each parameter's default; a tuple for a list of coefficients.
        learned: The parameters that a layer learns unless told otherwise.
        domains: The closed interval in which a layer keeps a parameter that it learns.
        moment_domains: The same, narrowed to where the formula has moments.
    """

    _derived_from: tuple[Formula[...], str] | None = None

    def __init__(
        self,
        name: str,
        body: Callable[..., Real],
        defaults: Mapping[str, Any],
        *,
        learned: Iterable[str] = (),
        domains: Domains | None = None,
        moment_domains: Domains | None = None,
        doc: str | None = None,
        _origin: str | None = None,
    ) -> None:
        self.name = self.__name__ = self.__qualname__ = name
        self.__doc__ = doc
        self.defaults: Mapping[str, Default] = {
            key: parameters.as_default(name, key, value) for key, value in defaults.items()
        }
        self.learned = (learned,) if isinstance(learned, str) else tuple(learned)
        self.domains: Domains = dict(domains or {})
        self.moment_domains: Domains = {**self.domains, **(moment_domains or {})}
        for key in (*self.learned, *self.moment_domains):
            if key not in self.defaults:
                raise ValueError(parameters.unknown_parameter(name, key, self.defaults))
        for key, (low, high) in (*self.domains.items(), *self.moment_domains.items()):
            if not low < high:
                raise ValueError(
                    f"the domain of {name}'s {key} is ({low}, {high}). Give it as (low, high), "
                    "with low below high."
                )
        self._body = body
        self._has_lists = parameters.has_lists(self.defaults)
        self._graphs = _Graphs()
        graph = self._graph(parameters.all_of(self.defaults))
        # No graph shows what a body does with lists of other lengths, so each is one of a kind.
        self._origin = (_origin or secrets.token_hex(16)) if self._has_lists else None
        self.key = digest((name, self.defaults, flatten([graph]), self._origin))
        if not self._has_lists:
            del self._body  # and with it all that it holds, such as the formula that it came from
        # Equal formulas pool their graphs, as one from a pickle cannot trace more.
        self._graphs = _graphs_by_key.intern(self.key, lambda: self._graphs)
        self._family = Family(self.key, self._program)
        # A key is the same for equal arithmetic, and a handle only for equal formulas.
        self._handle = digest((self.key, self.learned, self.domains, self.moment_domains))
        self.memo = Memo(self)
        # Equal formulas share the memo of the first, and so keep it alive.
        self.memo = _by_handle.intern(self._handle, lambda: self).memo

    if TYPE_CHECKING:

        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Real: ...

    else:

        def __call__(self, /, x, *args, **params):
            if args:
                params = self._by_name(args, params)
            if self._has_lists:
                variant, values = parameters.flatten(self.defaults, params)
                return frameworks.call(self._family, variant, (x, *values))[0]
            return frameworks.call(self._family, tuple(params), (x, *params.values()))[0]

    def per_channel(self, x: Real, params: Mapping[str, Real], after: int) -> Real:
        """A call whose parameters end with the channels, which in x have `after` axes behind."""
        variant, values = parameters.flatten(self.defaults, params)
        views = (SAME, *[View(inner=(1,) * after)] * len(values), SAME)
        return frameworks.call_on_views(self._family, variant, (x, *values), views)[0]

    def derivative(self, wrt: str = "x") -> Formula[P]:
        """The derivative in x, in a parameter, or in one coefficient of a list, such as "p[2]"."""
        return _derivative(self, wrt)

    def kinks(self, /, **params: Any) -> tuple[float, ...]:
        """Where the formula may change branch, from those comparisons that are linear in x."""
        variant, values = parameters.flatten(self.defaults, params)
        symbols, count = parameters.symbols(self.name, self.defaults, variant, first=1)
        roots = program(count, kinks.linear_kinks(trusting(self.inline(U, symbols))))
        found = frameworks.numpy_adapter.run(roots, [0.0, *map(float, values)])
        return tuple(sorted({root for root in found if math.isfinite(root)}))

    def inline(self, x: Node, params: Symbols) -> Node:
        """The graph at these nodes, one for each parameter, without the guard for a NaN in x."""
        return substitute(*self._graph_and_arguments(x, params))

    def as_unit(self, x: Node, params: Symbols) -> Node:
        """`inline`, as one node, so that derivatives in all that x depends on share one slope."""
        graph, arguments = self._graph_and_arguments(x, params)
        value = ops.strict(var(0), graph)
        return make("call", *arguments, payload=Definition(value, (None,) * len(arguments), False))

    @property
    def __signature__(self) -> inspect.Signature:
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        rest = (inspect.Parameter(name, kind, default=d) for name, d in self.defaults.items())
        return inspect.Signature([inspect.Parameter("x", kind), *rest])

    def __repr__(self) -> str:
        return f"<formula {self.name}{self.__signature__}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self._handle == other._handle

    def __hash__(self) -> int:
        return hash(self.key)

    def __prepare_scriptable__(self) -> NoReturn:
        raise TypeError(
            f"torch.jit.script cannot compile {self.name}. Use torch.export or torch.jit.trace."
        )

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> str | tuple[Any, ...]:
        home = sys.modules.get(self.__module__) if self.__module__.startswith("ogive.") else None
        if getattr(home, self.name, None) is self:
            return self.name
        if self._derived_from:
            return _derivative, self._derived_from
        # Anything else is stored as its graph, so it needs no function that pickle can import.
        graphs = {variant: flatten([graph]) for variant, graph in self._graphs.items()}
        names = ("learned", "domains", "moment_domains", "_origin")
        settings = {name: getattr(self, name) for name in names} | {"doc": self.__doc__}
        content = self.name, graphs, dict(self.defaults), settings
        return _restore_after, (definitions(self._graphs.values()), *content)

    def _graph(self, variant: Variant) -> Node:
        if variant not in self._graphs:
            symbols, _ = parameters.symbols(self.name, self.defaults, variant, first=1)
            self._graphs[variant] = trace(lambda: self._body(var(0), **symbols), self.name)
        return self._graphs[variant]

    def _graph_and_arguments(self, x: Node, params: Symbols) -> tuple[Node, list[Node]]:
        """The graph for lists of these lengths, and a node for each of its variables."""
        ordered = {name: params[name] for name in self.defaults}
        return self._graph(parameters.all_of(ordered)), [x, *parameters.leaves(ordered)]

    def _program(self, variant: Variant) -> Program:
        symbols, count = parameters.symbols(self.name, self.defaults, variant, first=1)
        value = ops.strict(var(0), self.inline(var(0), symbols))
        return program(count, [ops.guarded(parameters.leaves(symbols), value)])

    def _by_name(self, args: tuple[Any, ...], params: dict[str, Any]) -> dict[str, Any]:
        named = dict(zip(self.defaults, args, strict=False))
        if len(named) < len(args) or any(name in params for name in named):
            raise TypeError(f"too many arguments for {self.name}{self.__signature__}.")
        return named | params


def per_formula(build: Callable[..., T]) -> Callable[..., T]:
    """Cache `build(f, *constants)`, in a way that also works inside torch.compile."""

    def look_up(handle: str, *constants: Any) -> T:  # the compiler passes on only plain values
        return _by_handle[handle].memo[build](*constants)

    @functools.wraps(build)
    def wrapper(f: Formula[...], *constants: Any) -> T:
        return frameworks.untraced(look_up, f._handle, *constants)

    return wrapper


@per_formula
def _derivative(f: Formula[P], wrt: str) -> Formula[P]:
    coefficient = re.fullmatch(r"(\w+)\[(\d+)\]", wrt)
    name = coefficient[1] if coefficient else wrt
    if name != "x" and name not in f.defaults:
        raise ValueError(parameters.unknown_parameter(f.name, wrt, f.defaults))
    if isinstance(f.defaults.get(name), tuple) != bool(coefficient):
        cure = f"{name!r}" if coefficient else f"one of its coefficients, such as '{name}[0]'"
        raise ValueError(f"{f.name} has no derivative in {wrt!r}. Ask for {cure}.")

    def body(x: Node, /, **params: Any) -> Node:
        variable = params.get(name, x)
        if coefficient:
            index = int(coefficient[2])
            variable = variable[index] if index < len(variable) else var(-1)
        return derivative(f.inline(x, params), variable)

    result: Formula[P] = Formula(
        f"{f.name}_d{wrt}",
        body,
        f.defaults,
        learned=f.learned,
        domains=f.domains,
        moment_domains=f.moment_domains,
        doc=f"The derivative of {f.name} in {wrt}.",
        _origin=digest((f.key, wrt)),
    )
    if f._has_lists:  # its pickle then takes all the lengths that f's does
        result._derived_from = f, wrt
    return result


def _restore_after(_: list[Definition], *content: Any) -> Formula[...]:
    return _restore(*content)


def _restore(
    name: str,
    graphs: dict[Variant, Listing],
    defaults: dict[str, Default],
    settings: dict[str, Any],
) -> Formula[...]:
    known = {variant: unflatten(listing)[0] for variant, listing in graphs.items()}

    def body(x: Node, /, **params: Any) -> Node:
        if parameters.all_of(params) not in known:
            raise TraceError(
                "a pickled formula takes only lists of the lengths that it was used with. Call it "
                "once with this length before it is saved"
            )
        return known[parameters.all_of(params)]

    # A pickle of the first release has no origin, and is no more than its graphs.
    settings.setdefault("_origin", digest(graphs))
    formula: Formula[...] = Formula(name, body, defaults, **settings)
    formula._graphs.update(known)
    return formula
