"""Measurements of amcbench itself. Run each from the repository root, with `python -m`."""
