"""A whole `Chain` in a native call each way. No unit weights or activations are stored: a layer
computes them where it needs them, in the cache.

Small layers are too short to share among threads one by one, so a thread takes some samples through
all of them. The threads share each wide layer instead.
"""
