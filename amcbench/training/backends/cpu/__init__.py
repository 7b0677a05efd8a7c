"""Overrides for x86 CPUs."""
