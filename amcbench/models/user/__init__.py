"""Import users' model code and adapt it to the benchmark's interface."""
