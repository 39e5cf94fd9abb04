"""The release that introduced format 1 wrote the folders in `format_1`. Never write them again.

Each was copied from a run in progress, just after a save and between two reports. Its
`expected.json` holds what that release gave when it continued the copy.
"""

import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from briskrl import load_policy, train
from tests.forks import TRAINERS
from tests.helpers import ROOT, Watch, checkpoint_of, rows, timeless_rows
from tests.released.witness import Witness, answers

SAVED = Path(__file__).parent / "format_1"


def open_copy(name):
    folder = shutil.copytree(SAVED / name, Path(name))
    return folder, json.loads((folder / "expected.json").read_text())


def assert_matches(found, expected, where="expected"):
    """Floats may differ by rounding, and a dict may have gained keys. The rest must be equal."""
    if isinstance(expected, dict):
        for key in expected:
            assert key in found, f"{where} has {key}"
            assert_matches(found[key], expected[key], f"{where}.{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for number, pair in enumerate(zip(found, expected, strict=True)):
            assert_matches(*pair, f"{where}[{number}]")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=1e-4, abs=1e-5), where
    else:
        assert found == expected, where


def as_lists(weights):
    return {name: each.flatten().tolist() for name, each in weights.items()}


def steps_of(checkpoint):
    return sorted({int(each["step"]) for each in checkpoint["optimizer"]["state"].values()})


def outcome(folder):
    """Return what a lockstep run has left in its folder, and what its ranks have seen."""
    checkpoint, buffer = checkpoint_of(folder), (folder / "failure_buffer.jsonl").read_text()
    return {
        "frames": checkpoint["frames"],
        "steps": steps_of(checkpoint),
        "ranks": [json.loads(path.read_text()) for path in sorted(Path().glob("rank*.json"))],
        "buffer": [json.loads(line) for line in buffer.splitlines()],
        "rows": timeless_rows(folder),
        "agent": as_lists(checkpoint["agent"]),
        "policy": answers(load_policy(folder)),
    }


def assert_continued(folder, expected, messages):
    assert f"from {expected['saved']['frames']:,} frames" in messages and "fresh" not in messages
    earlier = rows(SAVED / folder.name)
    assert earlier and rows(folder)[: len(earlier)] == earlier
    if "continued" in expected:
        assert_matches(outcome(folder), expected["continued"])


@pytest.mark.parametrize("name", ["recurrent", "asynchronous", "two_ranks"])
def test_the_saved_policy_gives_the_same_answers(name):
    folder, expected = open_copy(name)
    assert_matches(answers(load_policy(folder)), expected["saved"]["policy"])


def test_a_recurrent_run_continues_its_episodes_curriculum_and_failure_buffer(backend, capsys):
    folder, expected = open_copy("recurrent")
    # With a larger budget, the learning rate goes on from the schedule's saved state.
    own = {"backend": backend, "num_frames": 576}
    summary = train(config_file=folder / "config.yaml", log_dir=folder, **own)
    assert (summary["status"], summary["backend"]) == ("finished", backend)
    assert_continued(folder, expected, capsys.readouterr().err)


@pytest.mark.slow
def test_two_ranks_continue_each_from_its_own_state(monkeypatch):
    folder, expected = open_copy("two_ranks")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        endpoint = f"--rdzv-endpoint=127.0.0.1:{probe.getsockname()[1]}"
    meeting = "--nproc-per-node=2", "--rdzv-backend=c10d", "--local-addr=127.0.0.1", endpoint
    words = f"config_file={folder / 'config.yaml'}", f"log_dir={folder}", "backend=fused"
    command = [sys.executable, "-m", "torch.distributed.run", *meeting, ROOT / "trainer.py", *words]
    agent = TRAINERS.popen(command, stderr=subprocess.PIPE, text=True)
    try:
        _, messages = agent.communicate(timeout=180)
    finally:
        agent.terminate()  # not a kill, which would leave the ranks behind
    assert agent.returncode == 0, messages
    assert_continued(folder, expected, messages)


def test_an_asynchronous_run_continues_its_episodes_and_counts(backend, capsys):
    folder, expected = open_copy("asynchronous")
    saved, first = expected["saved"], {}
    playing = {each["seed"]: each for each in saved["playing"]}

    class UntilAllHaveEnded(Watch):
        """The order of events is free, so no number of frames is sure to be enough."""

        def on_rollout(self, run):
            if not self.updates:
                first["agent"] = as_lists(run.agent.state_dict())
            seeds = {episode.seed for episode in self.episodes}
            if playing.keys() <= seeds and len(seeds) >= 4 * len(playing):
                run.stop()

    watch, witness = UntilAllHaveEnded(), Witness()
    own = {"backend": backend, "callbacks": [watch, witness], "num_frames": 20_000}
    summary = train(config_file=folder / "config.yaml", log_dir=folder, **own)
    assert_continued(folder, expected, capsys.readouterr().err)
    assert_matches(first["agent"], saved["agent"])

    ended = {episode.seed: episode for episode in watch.episodes}
    for seed, before in playing.items():
        hits = ended[seed].info["hits"]
        assert hits.startswith(before["hits"])
        assert (ended[seed].length, ended[seed].return_) == (before["length"], hits.count("1"))
    seeds = saved["ended"] + [episode.seed for episode in watch.episodes]
    assert len(seeds) == len(set(seeds)) == witness.count

    checkpoint, updates = checkpoint_of(folder), len(watch.updates)
    added = {key: updates * each for key, each in expected["each_update"].items()}
    assert summary["frames"] == saved["frames"] + added["frames"]
    assert steps_of(checkpoint) == [saved["steps"] + added["steps"]]
    for name in ("obs_normalizer.count", "reward_normalizer.count"):
        assert checkpoint["agent"][name].item() == saved["agent"][name][0] + added["frames"]
