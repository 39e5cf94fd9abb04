"""The application: it builds a run from a config, and looks after its process and files."""
