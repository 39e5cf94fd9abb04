"""A policy's rollouts hold its agents' own moves, each with all that it was paid."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch

from briskrl import Callback, UserError
from tests.games.tasks import Ledger, Nim, ParallelLedger, Recall, TurnLedger
from tests.helpers import Watch


class Audit(Callback):
    """Keeps each real step by the move's name, which is its observation."""

    def __init__(self):
        self.steps, self.cuts = {}, 0

    def on_start(self, run):
        Ledger.moves.clear()

    def on_rollout(self, run, rollouts):
        following = rollouts.next_observations()["vector"]
        finals = dict(zip(rollouts.final_rows, rollouts.final_observations["vector"], strict=True))
        lengths = (~rollouts.void).sum(axis=0)
        for step, column in np.argwhere(~rollouts.void).tolist():
            assert step < lengths[column]
            vector = rollouts.observations["vector"][step, column]
            name, at = tuple(vector[:3].tolist()), (step, column)
            assert name not in self.steps
            assert vector[3:6].argmax() == name[2] == column % 3  # it can tell its seat
            assert vector[6:].tolist() in ([], list(name[:2]))  # and the critic has the state
            if rollouts.truncated[at]:
                assert torch.equal(finals[step * rollouts.num_envs + column], following[at])
            self.steps[name] = {
                "action": rollouts.actions[at].item(),
                "reward": rollouts.rewards[at].item(),
                "is_first": rollouts.starts[at].item(),
                "next": tuple(following[at][:3].tolist()),
                "flags": (rollouts.terminated[at].item(), rollouts.truncated[at].item()),
                "is_cut": step + 1 == lengths[column] < rollouts.steps,
            }


@pytest.mark.slow
@pytest.mark.parametrize("game", [TurnLedger, ParallelLedger])
@pytest.mark.parametrize(
    "settings",
    [
        {"rollout_steps": 1},
        {"rollout_steps": 3, "multi_agent": {"central_critic": True}},
        {"rollout_steps": 16, "self_play": {"pool_size": 2, "interval": 200}},
    ],
    ids=["one step", "central critic", "pool"],
)
def test_each_move_is_learnt_from_once_with_its_own_reward_and_result(fit, game, settings):
    audit, watch = Audit(), Watch()
    quick = {"minibatch_size": 4, "ppo_epoch": 1, "normalize_obs": False, "num_frames": 800}
    fit(env=game, callbacks=[audit, watch], **quick, **settings)
    for name, found in audit.steps.items():
        move = {"next": found["next"]} | Ledger.moves[name]  # the run may end before that move
        is_truncated = move["end"] == "truncated" or (found["is_cut"] and not move["end"])
        assert found.pop("flags") == (move["end"] == "terminated", is_truncated)
        assert all(found[key] == move[key] for key in ("action", "reward", "is_first", "next"))
    assert {Ledger.moves[name]["end"] for name in audit.steps} == {None, "terminated", "truncated"}

    ours = sum(episode.length for episode in watch.episodes)
    if "self_play" in settings:
        assert ours <= len(audit.steps) < min(ours + 100, 0.85 * len(Ledger.moves))
        assert {episode.opponent for episode in watch.episodes} == {None, "pool"}
    else:
        assert len(Ledger.moves) - 12 <= len(audit.steps)  # at most one is open in each column


@pytest.mark.slow
def test_an_evaluation_on_the_same_game_drops_only_the_open_moves(fit):
    audit = Audit()
    quick = {"minibatch_size": 4, "ppo_epoch": 1, "normalize_obs": False, "rollout_steps": 5}
    passes = {"eval_num_envs": 0, "eval_interval": 40, "eval_episodes": 1}
    fit(env=TurnLedger, callbacks=[audit], backend="torch", num_frames=300, **quick, **passes)
    assert len(audit.steps) > 200
    assert all(
        found["reward"] == Ledger.moves[name]["reward"] for name, found in audit.steps.items()
    )


class Mortal(ParallelLedger):
    """Its first worker dies in the middle of a rollout."""

    calls = 0

    def step(self, actions):
        self.calls += 1
        if self.calls == 300 and not Path("died").exists():
            Path("died").touch()
            os._exit(1)
        return super().step(actions)


@pytest.mark.slow
@pytest.mark.usefixtures("torch_in_workers")
def test_a_restarted_worker_leaves_no_move_without_its_result(fit):
    audit, passes = Audit(), {"num_workers": 1, "worker_restarts": 1, "normalize_obs": False}
    fit(env=Mortal, callbacks=[audit], backend="torch", ppo_epoch=1, num_frames=1400, **passes)
    assert Path("died").exists()
    for (game, step, seat), found in audit.steps.items():
        assert found["next"][::2] == (game, seat) and found["next"][1] > step


def test_an_agents_episode_has_its_whole_return(fit):
    watch = Watch()
    fit(env=Nim, callbacks=[watch])
    first, second = watch.episodes[::2], watch.episodes[1::2]
    assert {each.agent for each in first} == {"first"} and len(first) > 50
    for ours, theirs in zip(first, second, strict=True):
        assert ours.seed == theirs.seed
        assert ours.return_ == -theirs.return_ == (1 if ours.length > theirs.length else -1)


def test_a_time_limit_truncates_every_agent(fit):
    class Flags(Callback):
        def on_rollout(self, run, rollouts):
            assert not rollouts.terminated.any()
            assert rollouts.truncated.sum() == (~rollouts.void).sum() == 128

    assert fit(env=Nim, max_episode_steps=2, callbacks=[Flags()])["train/length"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("recurrent", ["gru", "lstm"])
def test_the_stored_probabilities_follow_from_each_agents_own_history(fit, backend, recurrent):
    class Replay(Callback):
        def on_rollout(self, run, rollouts):
            fields = {name: x[:-1].flatten(0, 1) for name, x in rollouts.observations.items()}
            policy, values, _ = run.agent(
                fields, rollouts.states[0], rollouts.starts[:-1].flatten()
            )
            real = torch.from_numpy(~rollouts.void).flatten()
            found = policy.log_prob(rollouts.actions.flatten(0, 1)), values
            for ours, stored in zip(found, (rollouts.log_probs, rollouts.values[:-1]), strict=True):
                assert torch.allclose(ours[real], stored.flatten()[real], atol=1e-5)

    fit(
        env=TurnLedger,
        recurrent=recurrent,
        recurrent_size=8,
        observe_previous_action=True,
        learning_rate=0,
        ppo_epoch=1,
        freeze_normalizer=True,
        rollout_steps=8,
        num_frames=128,
        minibatch_size=16,
        backend=backend,
        callbacks=[Replay()],
    )


def test_each_agent_remembers_its_own_cue(fit):
    small = {"recurrent_size": 16, "hidden_size": 16, "rollout_steps": 7, "num_envs": 16}
    learning = {"num_frames": 6000, "learning_rate": 1e-2, "ppo_epoch": 2, "minibatch_size": 56}
    summary = fit(
        env=Recall, recurrent=True, eval_interval=10**6, eval_episodes=30, **small, **learning
    )
    assert summary["eval/return"] == 1


def test_padded_minibatches_have_one_shape_and_only_real_steps(fit):
    class Shapes(Callback):
        def on_rollout(self, run, rollouts):
            for minibatch in rollouts.minibatches(16, np.random.default_rng(0)):
                rows = minibatch.rows if minibatch.real is None else minibatch.rows[minibatch.real]
                assert len(rows) == 16 and not rollouts.void.ravel()[rows].any()

    for recurrent in (False, True):
        fit(
            env=TurnLedger,
            recurrent=recurrent,
            backend="torch",
            num_frames=256,
            ppo_epoch=1,
            callbacks=[Shapes()],
        )


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda step: step[0].update(a_0=np.zeros(2)), "a_0's observation does not fit"),
        (lambda step: step[1].update(a_1=np.nan), r"seed \d+.*a_1's reward is nan"),
        (lambda step: step[1].update(b=1), "'b' is not among possible_agents"),
        (lambda step: step[4].update(a_0={"action_mask": np.zeros(3)}), "no legal action"),
    ],
)
def test_a_faulty_game_is_named(fit, fault, message):
    class Faulty(ParallelLedger):
        calls = 0

        def step(self, actions):
            step, self.calls = super().step(actions), self.calls + 1
            if self.calls > 60:
                fault(step)
            return step

    with pytest.raises(UserError, match=message):
        fit(env=Faulty, normalize_obs=False)
