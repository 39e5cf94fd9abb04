"""Turn any Gymnasium space into flat arrays and back. Imports no torch."""
