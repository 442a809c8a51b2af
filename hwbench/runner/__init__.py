"""A whole run. Start at protocol.py."""
