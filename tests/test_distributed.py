"""Data-parallel training under the real torchrun, on loopback."""

import socket
import sys
from pathlib import Path

import pytest
import torch

from briskrl import UserError, load_policy
from briskrl.ppo import ppo_loss
from briskrl.rollouts import Batch
from tests.helpers import (
    ROOT,
    arguments,
    checkpoint_of,
    have_same_weights,
    rows,
    start_forked,
    summary_of,
    timeless_rows,
)


@pytest.fixture(autouse=True)
def _on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")


def torchrun(launches, **settings):
    """Start one torchrun agent for each list of options, and wait for all to succeed."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        endpoint = f"--rdzv-endpoint=127.0.0.1:{probe.getsockname()[1]}"
    meeting = "--rdzv-backend=c10d", "--local-addr=127.0.0.1", endpoint
    words = (
        ROOT / "tests/ranks.py",
        *arguments(callbacks="[{_target_:tests.ranks.Witness}]", **settings),
    )
    agents = [
        start_forked("torch.distributed.run", *meeting, *each, *words, script="-m")
        for each in launches
    ]
    try:
        assert [agent.wait(150) for agent in agents] == [0] * len(agents)
    finally:
        for agent in agents:
            agent.terminate()


def episodes_of(rank):
    return [line.split() for line in Path(f"episodes{rank}.txt").read_text().splitlines()]


@pytest.mark.slow
def test_two_nodes_train_one_policy(fit):
    nodes = [["--nnodes=2", "--nproc-per-node=1"]] * 2
    own = {"log_dir": "a", "recording": True, "max_grad_norm": None, "target_kl": 1e-4}
    torchrun(nodes, num_frames=1024, eval_interval=512, log_interval=1024, **own)
    for frames in (256, 512, 768, 1024):
        assert Path(f"state0-{frames}").read_bytes() == Path(f"state1-{frames}").read_bytes()
    first, second = map(episodes_of, (0, 1))
    assert not {each[0] for each in first} & {each[0] for each in second}
    returns = [float(each[1]) for each in first + second]
    assert summary_of("a")["train/return"] == pytest.approx(sum(returns) / len(returns))
    assert [row["frames"] for row in rows("a")] == [0, 512, 1024]
    agent = load_policy("a/checkpoint.pt").agent
    assert (agent.obs_normalizer.count, agent.reward_normalizer.count) == (256 + 1024, 1024)

    (weights, one, settings), (_, other, _) = (
        torch.load(f"first{n}.pt", weights_only=False) for n in (0, 1)
    )
    joined = {k: torch.cat([one[k], other[k]]) for k in one if torch.is_tensor(one[k])}
    vectors = [each["observations"]["vector"] for each in (one, other)]
    agent.load_state_dict(weights)
    batch = Batch(observations={"vector": torch.cat(vectors)}, real=slice(None), **joined)
    ppo_loss(agent, batch, settings)[0].backward()
    alone = [parameter.grad for parameter in agent.parameters()]
    torch.testing.assert_close(torch.load("gradient1.pt"), alone, rtol=1e-4, atol=1e-6)

    with pytest.raises(UserError, match="trained by 2 ranks, and cannot continue on 1"):
        fit(log_dir="a")


@pytest.mark.slow
def test_after_a_rank_is_killed_the_restart_continues_to_the_same_result():
    settings = {"env": "examples.custom_env:Maze", "num_frames": 2048, "save_interval": 512}
    settings |= {"curriculum": "adaptive", "curriculum.tasks": "[1,2,3]", "log_interval": 256}
    settings |= {"failure_buffer.size": 20, "failure_buffer.priority": "plr"}
    settings |= {"reward_model": "rnd"}
    torchrun([["--nproc-per-node=2"]], log_dir="whole", **settings)
    assert Path("state0-2048").read_bytes() == Path("state1-2048").read_bytes()
    Path("kill").write_text("1280")
    torchrun(
        [["--nnodes=2", "--nproc-per-node=1", "--max-restarts=3"]] * 2, log_dir="killed", **settings
    )
    assert not Path("kill").exists() and summary_of("killed")["backend"] == "fused"
    assert have_same_weights("killed", "whole") and timeless_rows("killed") == timeless_rows(
        "whole"
    )
    assert {each[2] for each in episodes_of(1)} == {"1", "2", "3"}


@pytest.mark.slow
def test_ranks_share_their_multipliers_and_their_cost_critics():
    settings = {"env": "tests.algorithms.costly:Offers", "constraints": "{cost:5}"}
    torchrun([["--nproc-per-node=2"]], log_dir="a", num_frames=1024, **settings)
    assert Path("state0-1024").read_bytes() == Path("state1-1024").read_bytes()
    first = checkpoint_of("a")
    ours, theirs = first["ppo"], first["ranks"][0]["ppo"]
    assert (
        ours["constraints"] == theirs["constraints"] and ours["constraints"]["cost"]["multiplier"]
    )
    torch.testing.assert_close(ours["critics"], theirs["critics"], rtol=0, atol=0)
