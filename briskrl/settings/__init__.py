"""From the command line and YAML files to the arguments of the hooks."""
