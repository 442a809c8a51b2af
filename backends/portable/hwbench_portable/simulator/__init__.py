"""Runs Triton kernels on the CPU as a chosen chip would. docs/simulation.md has its limits."""
