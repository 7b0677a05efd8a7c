"""Configuration, planning, scheduling and execution of training runs."""
