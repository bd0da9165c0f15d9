"""torch.fx.symbolic_trace, which has no tensors to run on, records a call as one node."""

from __future__ import annotations

import base64
import pickle
from collections.abc import Sequence
from typing import Any

from torch.fx import Proxy

from ogive.graph.program import Program
from ogive.memo import recent


def record(program: Program, values: Sequence[Any]) -> Sequence[Proxy]:
    # The node holds the program itself, so a pickled GraphModule runs in another process.
    stored = base64.b64encode(pickle.dumps(program)).decode()
    tracer = next(value for value in values if isinstance(value, Proxy)).tracer
    results = tracer.create_proxy("call_function", run_stored, (stored, *values), {})
    return [results[i] for i in range(len(program.outputs))]  # type: ignore[index]


def run_stored(stored: str, *values: Any) -> Sequence[Any]:
    from ogive.frameworks.torch.routes import run

    return run(_load(stored), values)


@recent
def _load(stored: str) -> Program:
    return pickle.loads(base64.b64decode(stored))
