"""What ogive needs from an array library."""

from __future__ import annotations

import abc
from collections.abc import Hashable, Sequence
from typing import Any

from ogive.frameworks.views import Views
from ogive.graph.program import ProgramFamily


class Adapter(abc.ABC):
    """Runs programs on one library's arrays. `frameworks.adapter_for` finds the one for a call."""

    @abc.abstractmethod
    def call(
        self, family: ProgramFamily, signature: Hashable, values: Sequence[Any]
    ) -> Sequence[Any]:
        """The outputs of `family.program(signature)` for arrays and Python numbers, with the
        program's derivatives under the library's autodiff."""

    @abc.abstractmethod
    def asarray(self, value: Any) -> Any:
        """`value` as an array that has a shape and can be reshaped."""

    @abc.abstractmethod
    def moveaxis(self, array: Any, source: Any, destination: Any) -> Any:
        """As NumPy's."""

    @abc.abstractmethod
    def promote(self, x: Any, other: Any) -> Any:
        """x in the dtype that the library gives to x + other."""

    @abc.abstractmethod
    def is_concrete(self, value: Any) -> bool:
        """Whether reading the value neither breaks a trace nor waits for a device."""

    def call_without_reshaping(
        self, family: ProgramFamily, signature: Hashable, values: Sequence[Any], views: Views
    ) -> Sequence[Any] | None:
        """`call` on rearranged arrays, if the adapter has a cheaper way than to reshape them."""
        return None

    def can_pair_halves(self, packed: Any) -> bool:
        """Whether a gated unit may read one array as rows of two. If not, it is sliced."""
        return True
