"""The hooks, the discovery of plugins, and the opening of their devices."""
