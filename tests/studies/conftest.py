import json
import sys

import pytest
import yaml

from briskrl import Trainer, compare
from tests.helpers import arguments


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command line in this process, with small settings. Return all that it printed."""

    def cli(*words, **settings):
        monkeypatch.setattr(sys, "argv", ["trainer.py", *arguments(**settings), *words])
        try:
            Trainer.cli()
        except SystemExit as ending:
            return "".join([*capsys.readouterr(), f"status {ending.code}"])
        return "".join(capsys.readouterr())

    return cli


@pytest.fixture
def run_compare(monkeypatch, capsys):
    def run_compare(*words):
        monkeypatch.setattr(sys, "argv", ["compare", *map(str, words)])
        compare.main()
        return capsys.readouterr().out

    return run_compare


@pytest.fixture
def write_run(tmp_path):
    """Write a folder whose return rises in a line, from 0 to `value` at `frames`."""

    def write_run(place, value, status="finished", frames=100, **settings):
        (folder := tmp_path / "runs" / place).mkdir(parents=True)
        (folder / "config.yaml").write_text(yaml.safe_dump(settings))
        rows = [
            {"frames": n, "time/seconds": n / 50, "eval/return": value * n / frames}
            for n in (0, frames)
        ]
        lines = "".join(json.dumps(row) + "\n" for row in rows)
        (folder / "metrics.jsonl").write_text(lines + '{"frames": 7, "eval/return')
        (folder / "summary.json").write_text(json.dumps({"status": status}))
        return folder

    return write_run
