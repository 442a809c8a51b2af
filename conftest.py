# The device markers come from hwbench's own pytest plugin.
pytest_plugins = ["pytester"]
