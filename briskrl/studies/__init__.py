"""Read many runs, and compare them over seeds and tasks."""
