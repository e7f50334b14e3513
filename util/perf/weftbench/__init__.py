"""Measures weft beside its peers, and writes the figures into docs/performance.md."""
