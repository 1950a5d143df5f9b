"""The commands: flags to a config to one call of the Python API."""
