"""What every other package speaks of: ops, cases, kernels, devices, dtypes, settings and errors."""
