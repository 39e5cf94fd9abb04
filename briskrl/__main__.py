"""`python -m briskrl`, which is the `briskrl` command."""

from briskrl.trainer import Trainer

if __name__ == "__main__":
    Trainer.cli()
