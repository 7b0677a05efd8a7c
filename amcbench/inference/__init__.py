"""Load, evaluate, time, check and export models."""
