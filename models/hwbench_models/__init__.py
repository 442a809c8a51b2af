"""Whole models, written once over the common op interface, and the commands that use them."""
