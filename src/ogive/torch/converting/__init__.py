"""Taking BatchNorm out of a model, and folding the result for inference.

`conversion` turns each BatchNorm into the layer in `fixed`. `watching` then records a run, from
which `planning` decides what to change around each norm, and `calibrating` measures the fresh ones.
`folding` merges constants into the layers that `neighbours` finds, and `folded` holds the rest.
"""
