"""Measures how long a kernel takes. docs/timing.md explains the method."""
