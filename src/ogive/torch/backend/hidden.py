"""Elementwise work that torch does inside other operations, written out as nodes."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx
from torch.nn import functional

from ogive.torch.backend import effects, private
from ogive.torch.backend.examples import constant, example, is_dense, name_of, sizes

_PRODUCTS = frozenset(
    {"linear", "matmul", "mm", "bmm", "addmm", "scaled_dot_product_attention"}
    | {f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)}
)


def write_out(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if name_of(node) in _PRODUCTS and effects.is_known(node) and is_dense(node):
            with graph.inserting_before(node):
                if example(node).dtype.itemsize == 2:
                    _autocast(node)
                elif node.target is functional.scaled_dot_product_attention:
                    _attention(node, *node.args, **node.kwargs)


def _call(graph: fx.Graph, function: Any, *args: Any, **kwargs: Any) -> fx.Node:
    node = graph.call_function(function, args, kwargs)
    args, kwargs = fx.map_arg((args, kwargs), example)
    node.meta["example_value"] = function(*args, **kwargs)
    return node


def _autocast(node: fx.Node) -> None:
    """A product keeps the narrow copy that autocast makes of its input."""
    for source in filter(is_dense, node.all_input_nodes):
        if example(source).dtype == torch.float32 and source.op != "placeholder":
            cast = node.graph.call_method("to", (source, example(node).dtype))
            cast.meta["example_value"] = example(source).to(example(node).dtype)
            node.replace_input_with(source, cast)


def _attention(
    node: fx.Node,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    scale: Any = None,
    **others: Any,
) -> None:
    """With dropout, torch's attention on a CPU is these steps, and keeps three square matrices."""
    share, scale, width = constant(dropout_p), constant(scale), sizes(query)[-1]
    scale = width**-0.5 if scale is None and type(width) is int else scale
    if not (example(node).is_cpu and all(map(is_dense, (query, key, value)))):
        return
    if type(share) is not float or type(scale) is not float or min(share, scale) <= 0:
        return
    if any(others.values()) or type(is_causal) is not bool or not private.is_attention_plain():
        return

    def call(function: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return _call(node.graph, function, *args, **kwargs)

    sides = query, call(torch.transpose, key, -2, -1)
    scores = call(torch.matmul, *(call(torch.mul, side, math.sqrt(scale)) for side in sides))
    if is_causal:
        square = call(
            torch.select, call(torch.flatten, call(torch.unsqueeze, scores, 0), 0, -3), 0, 0
        )
        attn_mask = call(torch.tril, call(torch.ones_like, square, dtype=torch.bool))
    if attn_mask is not None:
        if example(attn_mask).dtype == torch.bool:
            zeros = call(torch.zeros_like, attn_mask, dtype=example(node).dtype)
            attn_mask = call(
                torch.masked_fill, zeros, call(torch.logical_not, attn_mask), -math.inf
            )
        scores = call(torch.Tensor.add_, scores, attn_mask)
    weights = call(functional.dropout, call(private.safe_softmax, scores, -1), share)
    result = call(torch.matmul, weights, value)
    result.meta["example_value"] = example(node)  # which later views share their storage with
    node.replace_all_uses_with(result)
    node.graph.erase_node(node)
