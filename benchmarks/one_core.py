"""The settings of a learning run that has one core, so that others can run beside it."""

ONE_CORE = {"use_wandb": False, "html_report": False, "num_workers": 0, "num_threads": 1}
