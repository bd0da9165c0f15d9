"""A user's initializer, kept for `reset_parameters`. It pickles even if it is a lambda."""

import opcode
import pickle
import pickletools
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

_PYTHON = sys.version_info[:2]


class StoredInitializer:
    function: Callable[[Tensor], Any] | None = None
    _foreign: Any = None  # a state with another Python's bytecode, which would crash this one

    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        self.function = function

    def __call__(self, tensor: Tensor) -> None:
        if self.function is None:
            raise RuntimeError(
                "This layer's initializer was pickled as bytecode by another version of Python, "
                "so `reset_parameters` cannot run it. Build the layer again with its initializer."
            )
        result = self.function(tensor)
        if isinstance(result, Tensor) and result is not tensor:  # such as torch.randn_like
            tensor.copy_(result)

    def __deepcopy__(self, memo: dict[int, Any]) -> "StoredInitializer":
        return self

    def __getstate__(self) -> Any:
        import cloudpickle

        return self._foreign or (_PYTHON, cloudpickle.dumps(self.function))

    def __setstate__(self, state: Any) -> None:
        python, data = (None, state) if isinstance(state, bytes) else state
        if b"CodeType" not in data or (python == _PYTHON if python else _starts_as_ours(data)):
            self.function = pickle.loads(data)
        else:
            self._foreign = state


def _starts_as_ours(data: bytes) -> bool:
    """Format 1 names no version, but most versions number a function's first instruction anew."""
    values = [value for _, value, _ in pickletools.genops(data)]
    code = next(each for each in values[values.index("CodeType") :] if isinstance(each, bytes))
    return bytes([opcode.opmap["RESUME"], 0]) in code[:32]
