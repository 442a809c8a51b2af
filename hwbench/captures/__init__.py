"""Saves failing cases, and replays them and the buffers that other programs dump."""
