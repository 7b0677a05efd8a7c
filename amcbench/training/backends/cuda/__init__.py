"""Overrides and CUDA graphs for NVIDIA GPUs."""
