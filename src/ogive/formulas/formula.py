"""A formula: a traced function with named arguments, callable on any library's arrays."""

from __future__ import annotations

import functools
import inspect
import math
import re
import secrets
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self

from ogive import frameworks
from ogive.formulas import axes, parameters
from ogive.formulas.axes import Axis, RowSignature
from ogive.formulas.parameters import Default, Signature, Symbols
from ogive.formulas.saving import KerasConfig
from ogive.frameworks.views import Views
from ogive.graph import kinks, ops, rows
from ogive.graph.calls import trusting
from ogive.graph.derivatives import derivative, is_weighted_sum
from ogive.graph.node import Node, TraceError, make, var
from ogive.graph.pieces import U
from ogive.graph.program import FULL, ROW, Program, ProgramFamily, program
from ogive.graph.trace import Traced, trace
from ogive.graph.walk import (
    Definition,
    Listing,
    definitions,
    digest,
    flatten,
    substitute_all,
    unflatten,
)
from ogive.memo import Memo, Registry

type Real = Any  # a number, an array of any library, or a symbol
type Domains = Mapping[str, tuple[float, float]]


class _Graphs(dict[Signature, Traced]):
    """A formula's graphs for each set of lengths of its lists."""


_by_handle: Registry[Formula[...]] = Registry()
_graphs_by_key: Registry[_Graphs] = Registry()


class Formula[**P](KerasConfig):
    """A function of some inputs and parameters, applied to each entry of arrays that broadcast.
    Make one with `ogive.activation`.

    Attributes:
        name: What it is called.
        inputs: The names of its required arguments.
        outputs: The length of the tuple that it returns, or None for a single result.
        has_rows: Whether it uses statistics of a row. A call then takes `axis`, by default −1.
        is_unary: Whether it takes one number to one number, as moments and plots need.
        defaults: Each parameter's default; a tuple for a list of coefficients.
        learned: The parameters that a layer learns unless told otherwise.
        shared: Those of which it learns one value for all channels, unless told otherwise.
        domains: The closed interval in which a layer keeps a parameter that it learns.
        moment_domains: The same, narrowed to where the formula has moments.
    """

    _derived_from: tuple[Formula[...], str] | None = None
    _reads_scores = False  # see `OnScores`

    def __init__(
        self,
        name: str,
        body: Callable[..., Real],
        defaults: Mapping[str, Any],
        *,
        inputs: Sequence[str] = ("x",),
        learned: Iterable[str] = (),
        shared: Iterable[str] = (),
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
        self.inputs = tuple(inputs)
        # To a program, inputs after the first are parameters that every call gives.
        self._others = {**dict.fromkeys(self.inputs[1:], 0.0), **self.defaults}
        self.learned = (learned,) if isinstance(learned, str) else tuple(learned)
        self.shared = (shared,) if isinstance(shared, str) else tuple(shared)
        self.domains: Domains = dict(domains or {})
        self.moment_domains: Domains = {**self.domains, **(moment_domains or {})}
        for key in (*self.learned, *self.shared, *self.moment_domains):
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
        graphs, self.outputs = self._traced(parameters.all_of(self._others))
        self.has_rows = bool(rows.statistics(graphs))
        self.is_unary = len(self.inputs) == 1 and self.outputs is None and not self.has_rows
        self._is_plain = self.is_unary and not self._has_lists
        if self.has_rows and "axis" in (*self.inputs, *self.defaults):
            raise TraceError(
                f"cannot trace {name}: a call's `axis` says where its rows lie, so no argument of "
                "its own may have that name. Leave it out: statistics need no axis."
            )
        # No graph shows what a body does with lists of other lengths, so each is one of a kind.
        self._origin = (_origin or secrets.token_hex(16)) if self._has_lists else None
        form = () if self.is_unary else (self.inputs, self.outputs)
        self.key = digest((name, self.defaults, flatten(graphs), self._origin, *form))
        if not self._has_lists:
            del self._body  # and with it all that it holds, such as the formula that it came from
        # Equal formulas pool their graphs, as one from a pickle cannot trace more.
        self._graphs = _graphs_by_key.intern(self.key, lambda: self._graphs)
        self._family = ProgramFamily(self.key, self._program)
        if self.has_rows:
            self._along = ProgramFamily(f"rows:{self.key}", self._row_program)
        # A key is the same for equal arithmetic, and a handle only for equal formulas.
        self._handle = digest(
            (self.key, self.learned, self.domains, self.moment_domains, *self.shared)
        )
        self.memo = Memo(self)
        # Equal formulas share the memo of the first, and so keep it alive.
        self.memo = _by_handle.intern(self._handle, lambda: self).memo

    if TYPE_CHECKING:

        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Real: ...

    else:

        def __call__(self, /, *args, **params):
            if self._is_plain and len(args) == 1:  # the usual call, so kept short
                return frameworks.call(self._family, tuple(params), (*args, *params.values()))[0]
            axis = params.pop("axis", -1) if self.has_rows else -1
            return self.apply(*self.bound(args, params), axis)

    @property
    def settings(self) -> dict[str, Any]:
        """What layers need to know, as keywords for a formula that is made from this one."""
        names = "learned", "shared", "domains", "moment_domains"
        return {name: getattr(self, name) for name in names}

    def bound(
        self, args: Sequence[Real], params: Mapping[str, Real]
    ) -> tuple[Real, dict[str, Real]]:
        """A call's first input, and its other arguments by name, beginning with the inputs."""
        if len(args) == len(self.inputs) and params.keys() <= self.defaults.keys():
            return args[0], dict(zip(self.inputs[1:], args[1:], strict=True), **params)
        named = dict(zip((*self.inputs, *self.defaults), args, strict=False))
        if len(named) < len(args) or any(name in params for name in named):
            raise TypeError(f"too many arguments for {self.name}{inspect.signature(self)}.")
        named.update(params)
        if self.inputs[0] not in named and "x" in named and "x" not in self.inputs:
            named[self.inputs[0]] = named.pop("x")
        for name in self.inputs:
            if name not in named:
                raise TypeError(f"{self.name}{inspect.signature(self)} needs a value for {name}.")
        return named.pop(self.inputs[0]), {
            name: named.pop(name) for name in self.inputs[1:]
        } | named

    def apply(self, x: Real, others: Mapping[str, Real], axis: Axis = -1) -> Real:
        """A call with arguments as `bound` gives them."""
        signature, values = self._flattened(x, others)
        if not self.has_rows:
            results = frameworks.call(self._family, signature, values)
        elif not frameworks.are_symbols(values):
            results = axes.along(self._along, signature, values, axis, self.outputs or 1)
        elif axis == -1:
            results = frameworks.call(self._family, signature, values)
        else:
            raise TraceError(
                f"it calls {self.name} with axis={axis}, but inside a formula the row is the outer "
                "one's. Give `axis` to the outer call"
            )
        return results[0] if self.outputs is None else tuple(results)

    def on_views(self, x: Real, others: Mapping[str, Real], views: Views) -> Real:
        """`apply`, with a view for each array and each result. A row is last in every view."""
        signature, values = self._flattened(x, others)
        if self.has_rows:
            shared = axes.shared_inputs(values, [(-1 - view.depth,) for view in views])
            results = axes.on_views(self._along, (signature, views[0].depth, shared), values, views)
        else:
            results = frameworks.call_on_views(self._family, signature, values, views)
        return results[0] if self.outputs is None else tuple(results)

    def derivative(self, wrt: str = "x") -> Formula[P]:
        """The derivative in an argument, by default the first, or in one coefficient of a list,
        such as "p[2]"."""
        if self.has_rows:
            raise ValueError(
                f"{self.name} uses statistics of a row, so its derivative is a matrix and no "
                "formula. Differentiate a call with torch or JAX."
            )
        return _derivative(self, wrt)

    def require_unary(self) -> None:
        if not self.is_unary:
            why = "mixes several entries of its input" if self.has_rows else "has several results"
            why = f"takes {' and '.join(self.inputs)}" if len(self.inputs) > 1 else why
            raise ValueError(
                f"{self.name} {why}, but this needs a function of one number. Choose an "
                "elementwise one, such as gelu."
            )

    def kinks(self, /, **params: Any) -> tuple[float, ...]:
        """Where the formula may change branch, from those comparisons that are linear in x."""
        self.require_unary()
        signature, values = parameters.flatten(self.defaults, params)
        symbols, count = parameters.symbols(self.name, self.defaults, signature, first=1)
        roots = program(count, kinks.linear_kinks(trusting(self.inline(U, symbols))))
        found = frameworks.numpy_adapter.run(roots, [0.0, *map(float, values)])
        return tuple(sorted({root for root in found if math.isfinite(root)}))

    def inline(self, x: Node, params: Symbols) -> Node:
        """The graph at these nodes, one for each parameter, without the guard for a NaN in x."""
        return self._inlined(x, params)[0]

    def as_unit(self, x: Node, params: Symbols) -> Node:
        """`inline`, as one node, so that derivatives in all that x depends on share one slope."""
        (graph,), arguments = self._graphs_and_arguments(x, params)
        value = ops.passing_nan(var(0), graph)
        return make("call", *arguments, payload=Definition(value, (None,) * len(arguments), False))

    def on_symbols(self, x: Node, others: Symbols) -> Real:
        """`inline` for any formula: its results as the function returned them."""
        results = self._inlined(x, others)
        return results[0] if self.outputs is None else tuple(results)

    @property
    def __signature__(self) -> inspect.Signature:
        new = functools.partial(inspect.Parameter, kind=inspect.Parameter.POSITIONAL_OR_KEYWORD)
        rest = [new(name, default=default) for name, default in self.defaults.items()]
        if self.has_rows:
            rest.append(new("axis", default=-1, kind=inspect.Parameter.KEYWORD_ONLY))
        return inspect.Signature([*map(new, self.inputs), *rest])

    def __repr__(self) -> str:
        shown = (
            each.replace(annotation=each.empty)
            for each in inspect.signature(self).parameters.values()
        )
        return f"<formula {self.name}{inspect.Signature(list(shown))}>"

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
        graphs = {signature: flatten(each.nodes) for signature, each in self._graphs.items()}
        more = {"inputs": self.inputs, "outputs": self.outputs, "_origin": self._origin}
        content = (
            self.name,
            graphs,
            dict(self.defaults),
            self.settings | more | {"doc": self.__doc__},
        )
        nodes = [node for each in self._graphs.values() for node in each.nodes]
        return _restore_after, (definitions(nodes), *content)

    def _flattened(self, x: Real, others: Mapping[str, Real]) -> tuple[Signature, list[Real]]:
        """A call's signature and its program's inputs, of which the first sets the dtype."""
        for name in self.inputs[1:]:
            if hasattr(x, "dtype") and getattr(others[name], "dtype", x.dtype) is not x.dtype:
                x = frameworks.adapter_for((x,)).promote(x, others[name])
        signature, values = parameters.flatten(self.defaults, others)
        values.insert(0, x)
        if self.has_rows and not self._reads_scores:
            frameworks.numpy_adapter.refuse_masked(values, self.name)
        return signature, values

    def _traced(self, signature: Signature) -> Traced:
        if signature not in self._graphs:
            symbols, _ = parameters.symbols(self.name, self._others, signature, first=1)
            self._graphs[signature] = trace(lambda: self._body(var(0), **symbols), self.name)
        return self._graphs[signature]

    def _graphs_and_arguments(self, x: Node, others: Symbols) -> tuple[Sequence[Node], list[Node]]:
        """The graphs for lists of these lengths, and a node for each of their variables."""
        ordered = {name: others[name] for name in self._others}
        return self._traced(parameters.all_of(ordered)).nodes, [x, *parameters.leaves(ordered)]

    def _inlined(self, x: Node, others: Symbols) -> list[Node]:
        return substitute_all(*self._graphs_and_arguments(x, others))

    def _guarded(self, result: Node, others: Symbols) -> Node:
        """NaN where an argument is. One of several results minds only those that it uses."""
        if self._reads_scores:
            return result
        x, *rest = var(0), *parameters.leaves(others)
        if self.outputs is not None:
            rest = [each for each in rest if each.free <= result.free]
        uses_x = self.outputs is None or x.free <= result.free
        inputs = [x, *(others[name] for name in self.inputs[1:])]
        uses_all = all(each.free <= result.free for each in [x] * uses_x + rest)
        if len(inputs) > 1 and uses_all and is_weighted_sum(result, inputs):
            return result  # it passes NaN on as it is, and its backward pass then reads no input
        return ops.guarded(rest, ops.passing_nan(x, result) if uses_x else result)

    def _program(self, signature: Signature) -> Program:
        symbols, count = parameters.symbols(self.name, self._others, signature, first=1)
        return program(count, [self._guarded(y, symbols) for y in self._inlined(var(0), symbols)])

    def _row_program(self, chosen: RowSignature) -> Program:
        signature, depth, shared = chosen
        symbols, count = parameters.symbols(self.name, self._others, signature, first=1)
        results, per_row = rows.once_a_row(self._inlined(var(0), symbols), shared)
        outputs = [
            self._guarded(rows.as_total(y) if is_statistic else y, symbols)
            for y, is_statistic in zip(results, per_row, strict=True)
        ]
        return program(count, outputs, [ROW if each else FULL for each in per_row], depth)


def per_formula[T](build: Callable[..., T]) -> Callable[..., T]:
    """Cache `build(f, *constants)`, in a way that also works inside torch.compile."""

    def look_up(handle: str, *constants: Any) -> T:  # the compiler passes on only plain values
        return _by_handle[handle].memo[build](*constants)

    @functools.wraps(build)
    def wrapper(f: Formula[...], *constants: Any) -> T:
        return frameworks.untraced(look_up, f._handle, *constants)

    return wrapper


@per_formula
def _derivative[**P](f: Formula[P], wrt: str) -> Formula[P]:
    coefficient = re.fullmatch(r"(\w+)\[(\d+)\]", wrt)
    name = coefficient[1] if coefficient else wrt
    if name not in ("x", *f.inputs, *f.defaults):
        raise ValueError(parameters.unknown_parameter(f.name, wrt, f._others))
    if isinstance(f.defaults.get(name), tuple) != bool(coefficient):
        cure = f"{name!r}" if coefficient else f"one of its coefficients, such as '{name}[0]'"
        raise ValueError(f"{f.name} has no derivative in {wrt!r}. Ask for {cure}.")

    def body(x: Node, /, **params: Any) -> Real:
        variable = params.get(name, x)
        if coefficient:
            index = int(coefficient[2])
            variable = variable[index] if index < len(variable) else var(-1)
        slopes = [derivative(result, variable) for result in f._inlined(x, params)]
        return slopes[0] if f.outputs is None else tuple(slopes)

    result: Formula[P] = Formula(
        f"{f.name}_d{wrt}",
        body,
        f.defaults,
        inputs=f.inputs,
        doc=f"The derivative of {f.name} in {wrt}.",
        _origin=digest((f.key, wrt)),
        **f.settings,
    )
    if f._has_lists:  # its pickle then takes all the lengths that f's does
        result._derived_from = f, wrt
    return result


def _restore_after(_: list[Definition], *content: Any) -> Formula[...]:
    return _restore(*content)


def _restore(
    name: str,
    graphs: dict[Signature, Listing],
    defaults: dict[str, Default],
    settings: dict[str, Any],
) -> Formula[...]:
    length = settings.pop("outputs", None)
    known = {
        signature: Traced(tuple(unflatten(each)), length) for signature, each in graphs.items()
    }

    def body(x: Node, /, **params: Any) -> Real:
        if parameters.all_of(params) not in known:
            raise TraceError(
                "a pickled formula takes only lists of the lengths that it was used with. Call it "
                "once with this length before it is saved"
            )
        traced = known[parameters.all_of(params)]
        return traced.as_returned(traced.nodes)

    # A pickle of the first release has no origin, and is no more than its graphs.
    settings.setdefault("_origin", digest(graphs))
    formula: Formula[...] = Formula(name, body, defaults, **settings)
    formula._graphs.update(known)
    return formula
