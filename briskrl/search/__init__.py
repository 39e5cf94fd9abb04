"""`sweep=optuna`: a search for settings, whose winner is confirmed on new seeds."""
