"""Exact references, the accuracy contract's error measure, and the table in docs/accuracy.md."""
