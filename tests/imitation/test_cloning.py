"""Behavioural cloning, PPO from a cloned policy, and a dataset in the replay buffer."""

import copy

import numpy as np
import pytest
import torch
import yaml

from briskrl import Callback, UserError, load_policy
from briskrl.datasets.loading import load_dataset
from tests import tasks
from tests.helpers import (
    Crash,
    KillAt,
    Watch,
    checkpoint_of,
    have_same_weights,
    timeless_rows,
)
from tests.imitation.tasks import Paid, demonstrate

PASSES = {"eval_interval": 10**6, "eval_episodes": 20}


def naming(seen):
    return int(seen[0][0] in (1, 1001))


def test_a_clone_acts_as_the_dataset_and_reports_the_loss_of_unseen_episodes(clone, backend):
    dataset = demonstrate("a.npz", tasks.NameIt(), naming, 40)
    run = clone(dataset, env=tasks.NameIt, num_frames=2048, backend=backend, **PASSES)
    assert run["eval/return"] == 1 and run["backend"] == backend and "train/return" not in run

    policy = load_policy(run["dir"])
    data = load_dataset("a.npz", policy.agent.layout)
    learnt, held = data.split(0.1)
    assert len(held) == 4 and sorted([*learnt, *held]) == data.steps.tolist()
    chances = policy.distribution(data.observations["vector"][held])
    expected = -chances.log_prob(torch.tensor(data.actions[held, 0])).mean()
    assert run["loss/held_out"] == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize("recurrent", [False, "gru"])
def test_held_out_steps_are_never_drawn_and_sequences_follow_their_episodes(clone, recurrent):
    counts = np.arange(60, dtype=np.float32)[:, None]  # ten episodes of five steps
    np.savez(
        "a.npz", observations=counts, actions=np.zeros(50), terminations=np.arange(50) % 5 == 4
    )
    drawn = []

    class Sees(Callback):
        def on_rollout(self, run, rollouts):
            seen = rollouts.observations["vector"][..., 0]
            assert torch.equal(rollouts.next_observations()["vector"][..., 0], seen[:-1] + 1)
            if recurrent:
                assert torch.equal(rollouts.starts, seen % 6 == 0)
                assert not drawn or torch.equal(seen[0], drawn[-1][-1])
            drawn.append(seen.clone())

    own = {"bc": {"held_out": 0.2}, "recurrent": recurrent, "callbacks": [Sees()]}
    run = clone({"path": "a.npz"}, env=tasks.Counting, num_frames=1024, backend="torch", **own)
    learnt, held = load_dataset("a.npz", load_policy(run["dir"]).agent.layout).split(0.2)
    assert torch.cat(drawn).unique().tolist() == learnt.tolist() and len(held) == 10


def test_the_keys_that_cloning_uses_are_recorded(clone, balancing, capsys):
    run = clone(balancing, entropy_coef=0.1, num_frames=1, backend="torch")
    written = yaml.safe_load((run["dir"] / "config.yaml").read_text())
    assert (written["entropy_coef"], written["minibatch_size"]) == (0.1, 32)
    assert "nothing uses" not in capsys.readouterr().err


def test_a_clone_with_memory_remembers(clone):
    dataset = demonstrate("a.npz", tasks.Remember(), naming, 40)
    own = {"recurrent": "gru", "recurrent_size": 16, "rollout_steps": 8, "learning_rate": 0.01}
    run = clone(dataset, env=tasks.Remember, num_frames=21_000, **own, **PASSES)
    assert run["eval/return"] == 1 and run["loss/held_out"] < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("recurrent", [False, "lstm"])
def test_cloning_continues_exactly_and_only_on_the_same_data(clone, balancing, recurrent):
    own = {"recurrent": recurrent, "recurrent_size": 8, "rollout_steps": 8, "num_frames": 1024}
    whole = clone(balancing, **own)
    half = clone(balancing, **own | {"num_frames": 512})
    clone(balancing, **own, log_dir=half["dir"])
    assert have_same_weights(whole["dir"], half["dir"])

    arrays = dict(np.load(balancing["path"]))
    np.savez(balancing["path"], **arrays | {"actions": 1 - arrays["actions"]})
    longer = own | {"num_frames": 2048, "log_dir": half["dir"]}
    with pytest.raises(UserError, match="has changed since the run began"):
        clone(balancing, **longer)
    assert clone(balancing, **longer, resume_ignore=["dataset"])["frames"] == 2048


@pytest.mark.slow
def test_ppo_keeps_a_clones_policy_and_normaliser_while_the_critic_learns(
    clone, fit, swinging, backend
):
    source = clone(swinging, env="Pendulum-v1", shared_layers=1)["dir"]
    cloned, changed = checkpoint_of(source)["agent"], []

    class Compares(Callback):
        def on_update(self, run):
            now = run.agent.state_dict()
            changed.append({k.split(".")[0] for k in now if not torch.equal(now[k], cloned[k])})

    own = {"load_path": source, "critic_warmup_frames": 256, "backend": backend}
    own |= {"save_interval": 128, "log_interval": 128, "schedule": {"learning_rate": "constant"}}
    whole = fit(**own, callbacks=[Compares()])
    assert changed[0] == changed[1] == {"critic", "reward_normalizer"}
    assert changed[2] == changed[0] | {"trunk", "actor", "log_std"}
    rates = [row["schedule/learning_rate"] for row in timeless_rows(whole["dir"])]
    assert rates == pytest.approx([3e-6, 3e-6, 3e-6, 4.5e-6])
    assert checkpoint_of(whole["dir"])["optimizer"]["groups"][1]["lr"] == 3e-4
    assert yaml.safe_load((whole["dir"] / "config.yaml").read_text())["algorithm"] == "ppo"

    for frames in (256, 512):
        with pytest.raises(Crash):
            fit(**own, log_dir="cut", callbacks=[KillAt(frames)])
    fit(**own, log_dir="cut", callbacks=[])
    assert have_same_weights(whole["dir"], "cut")


def test_the_critic_learns_first_after_a_clone_unless_told_otherwise(clone, fit, balancing, capsys):
    source = clone(balancing, backend="torch")["dir"]
    settings = checkpoint_of(fit(load_path=source, num_frames=1, backend="torch")["dir"])[
        "settings"
    ]
    assert settings["critic_warmup_frames"] and settings["freeze_normalizer"]
    assert "load_path is a cloned policy" in capsys.readouterr().err
    again = fit(load_path=source, num_frames=1, backend="torch", freeze_normalizer=False)
    assert not checkpoint_of(again["dir"])["settings"]["freeze_normalizer"]


@pytest.mark.parametrize("num_envs", [1, 3])
@pytest.mark.parametrize("has_finals", [True, False])
def test_the_replay_buffer_starts_with_the_datasets_steps(learn, num_envs, has_finals):
    choices = iter([0, 0, 0, 1, 0, 1] * 3)
    left_out = () if has_finals else ["next_observations"]
    dataset = demonstrate("a.npz", Paid(), lambda _: next(choices), 9, left_out)
    arrays, found = np.load("a.npz"), []

    class Reads(Callback):
        def on_start(self, run):
            buffer = run.learner.replay_buffer
            rows = torch.tensor(np.flatnonzero(buffer.ring.is_drawable))
            found.append(copy.deepcopy(buffer.reader({"rows": rows}, None)))

    own = {"replay_buffer": {"n_step": 1}, "gamma": 0.5, "num_envs": num_envs, "backend": "torch"}
    learn("dqn", env=Paid, dataset=dataset, callbacks=[Reads()], num_frames=1, **own)
    (batch,) = found
    columns = (
        batch.observations["vector"][:, 0],
        batch.actions[:, 0],
        batch.returns,
        batch.discounts,
    )
    ended = arrays["terminations"]
    expected = arrays["observations"][:, 0], arrays["actions"], arrays["rewards"], 0.5 * ~ended
    kept = has_finals | ended | ~arrays["truncations"]
    assert sorted(np.stack(columns, 1).tolist()) == sorted(np.stack(expected, 1)[kept].tolist())
    goes_on = batch.discounts > 0
    assert torch.equal(batch.next_observations["vector"][goes_on, 0], columns[0][goes_on] + 1)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["r2d1", "sac"])
def test_a_prefilled_run_continues_exactly_without_the_file(
    learn, algorithm, balancing, swinging, tmp_path
):
    dataset, watch = swinging if algorithm == "sac" else balancing, Watch()
    whole = learn(algorithm, dataset=dataset, callbacks=[watch])
    assert watch.run.learner.replay_buffer.ring.heads.sum() > 520
    half = learn(algorithm, dataset=dataset, num_frames=200)
    (tmp_path / dataset["path"]).unlink()
    learn(algorithm, dataset=dataset, log_dir=half["dir"])
    assert have_same_weights(whole["dir"], half["dir"])


def test_what_cannot_serve_is_refused(fit, clone, learn, balancing):
    np.savez("seen.npz", observations=np.zeros((5, 4)))
    np.savez("unpaid.npz", observations=np.zeros((5, 4)), actions=np.zeros(5))
    for attempt, message in [
        (lambda: fit(dataset=balancing), "Nothing would read dataset.path"),
        (lambda: clone({"path": None}), "algorithm=bc needs dataset.path"),
        (lambda: clone({"path": "seen.npz"}), "needs actions.*gail.inputs"),
        (lambda: clone(balancing, gamma=0.9), "gamma does not apply"),
        (lambda: clone(balancing, reward_model="rnd"), "reward_model does not apply"),
        (lambda: learn("dqn", dataset={"path": "unpaid.npz"}), "needs rewards"),
        (lambda: learn("dqn", dataset=balancing, replay_buffer={"size": 99}), "size to 205"),
    ]:
        with pytest.raises(UserError, match=message):
            attempt()
