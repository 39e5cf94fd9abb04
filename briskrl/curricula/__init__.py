"""Tasks, the curricula that choose among them, and the buffers that replay episodes."""
