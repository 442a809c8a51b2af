"""Saves a call, and replays it. docs/replay.md describes the format."""
