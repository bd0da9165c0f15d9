"""Formulas that do more than take one number to one number."""

import ogive as og


@og.activation(learned=("weight", "bias"), shared="bias")
def scaled(x, weight=1.0, bias=0.0):
    return weight * x / og.math.sqrt(og.math.mean(x * x) + 1) + bias


@og.activation(learned="decay")
def cell(current, potential, decay=0.9):
    total = decay * potential + current
    return og.math.tanh(total), total
