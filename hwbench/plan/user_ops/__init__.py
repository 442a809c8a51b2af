"""Ops that are derived from a user's function, or from a benchmark's problem file."""
