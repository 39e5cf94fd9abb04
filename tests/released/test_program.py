"""`program.py` gives the values that it gave with release 0.1.0."""

import json
import sys
from pathlib import Path

import pytest

from tests.helpers import arguments, rows, run_forked, summary_of
from tests.released import program
from tests.released.witness import answers

# At 256 frames, where the first process ends, and at 512.
KNOWN = {
    "kiloframes": (0.256, 0.512),
    "tally": (32, 78.5),
    "curriculum/level": (1, 2),
    "train/return": (5.860465, 5.486486),
    "train/length": (5.581395, 5.567568),
    "replay/return": (8, 5.9375),
    "failure_buffer/replay_probability": (0.2321429, 0.2156863),
    "loss/penalty": (0.375, 0.09375),
    "loss/gate": (0.9297472, 0.9723646),
    "loss/value": (5.437218, 3.265169),
    "loss/grad_norm": (2.189142, 1.736965),
    "eval/return": (5.3, 6.3),
    "eval/accuracy": (1, 1),
}


@pytest.mark.slow
def test_a_released_program_trains_continues_evaluates_and_loads(monkeypatch, capsys):
    def call_cli(*words):
        monkeypatch.setattr(sys, "argv", ["program.py", *words])
        program.MyTrainer.cli()
        return capsys.readouterr()

    settings = {"log_dir": "a", "num_workers": 1, "bonus": 0.5, "width": 3, "learning_rate": 0.1}
    settings |= {"eval_interval": 256, "log_interval": 256}
    settings |= {"callbacks": "[{_target_:tests.released.program.Tally}]"}
    settings |= {"advantage_noise": 0, "schedule.learning_rate": "constant"}  # the old defaults
    done = run_forked(*arguments(num_frames=256, **settings), script=program.__file__)
    assert done.returncode == 0, done.stderr
    assert "train finished" in done.stdout and "in 1 worker" in done.stderr

    out, err = call_cli(*arguments(num_frames=512, **settings | {"num_workers": 0}))
    assert "loaded what was saved at 256" in out and "fresh" not in err
    assert [row["frames"] for row in rows("a")] == [0, 256, 512]
    for key, known in KNOWN.items():
        assert [row[key] for row in rows("a")[1:]] == pytest.approx(known, rel=1e-4), key
    hard_seeds = json.loads(Path("a/hard_seeds.json").read_text())
    assert hard_seeds == [1949263530, 1509310787, 1633996984, 1551211625]

    # The checkpoint gives the agent's width and the curriculum's level.
    out, _ = call_cli(*arguments(mode="eval", load_path="a", log_dir="b", eval_episodes=3))
    assert "loaded what was saved at 512" in out and "eval finished" in out
    assert summary_of("b")["eval/accuracy"] == 1
    assert Path("b/episodes.csv").read_text().splitlines() == [
        "seed,return,length,success,finished,suite",
        "950197290,6.0,6,True,True,",
        "209270347,6.0,6,True,True,",
        "971993908,7.0,7,False,True,",
    ]

    assert answers(program.MyTrainer.load_policy("a")) == {
        "values": pytest.approx([2.096685, 3.284603, 2.974835], rel=1e-4),
        "chances": pytest.approx([0.476018, 0.5335, 0.4451616], rel=1e-4),
    }
