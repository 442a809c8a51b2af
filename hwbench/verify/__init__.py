"""Inputs, guards, bounds and the verdict. docs/verdicts.md explains the method."""
