"""Play episodes, for training and for evaluation."""
