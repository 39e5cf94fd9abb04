"""The modules that an agent is built from."""
