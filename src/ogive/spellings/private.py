"""What torch does not promise to keep, for tracers that must not import torch or our adapter."""

import sys

_COUNT = "torch.autograd._get_sequence_nr"


def autograd_nodes_made() -> int:
    """How many this thread has made. From torch 2.14 an `autograd.Function` is applied in C, and
    nothing else shows that a symbol went through one that returns its input."""
    count = getattr(sys.modules.get("torch.autograd"), _COUNT.rpartition(".")[2], None)
    return count() if count else 0
