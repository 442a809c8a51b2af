"""Decides whether a kernel is right. docs/verdicts.md explains the rule."""
