"""The asynchronous sampler, with real workers."""

import os
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest
import torch

from briskrl import Callback, Trainer, UserError, load_policy
from briskrl.storage.checkpoints import read_checkpoint
from tests import tasks
from tests.helpers import Crash, KillAt, Watch, checkpoint_of, rows

ASYNC = {"sampler": "async", "num_workers": 2}
CENTRAL = ASYNC | {"actors": {"inference": "central"}}


class Keep(Watch):
    """Keeps a copy of each rollout's tensors."""

    def __init__(self):
        super().__init__()
        self.rollouts = []

    def on_rollout(self, run, rollouts):
        named = vars(rollouts) | rollouts.observations
        self.rollouts.append({k: v.clone() for k, v in named.items() if torch.is_tensor(v)})


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [ASYNC, CENTRAL | {"recurrent": "lstm"}, ASYNC | {"recurrent": "gru", "backend": "torch"}],
    ids=["in workers", "central lstm", "central gru in torch"],
)
def test_with_still_weights_the_learner_finds_the_actors_probabilities(fit, settings):
    """With memory, that holds only if each unroll brings the state that it began with."""

    class Shake(Keep):
        def on_start(self, run):
            with torch.no_grad():
                run.agent.actor[-1].weight *= 300

    keep = Shake()
    still = {"learning_rate": 0, "normalize_obs": False, "gamma": 0.5, "rollout_steps": 8}
    run = fit(env=tasks.Counting, env_kwargs={"length": 21}, callbacks=[keep], **still, **settings)
    assert run["train/return"] == run["train/length"] == 21
    for rollout in keep.rollouts:
        assert rollout["log_probs"].std() > 0.05 and rollout["log_rhos"].abs().max() < 1e-4
        steps = rollout["vector"][..., 0]
        assert torch.equal(rollout["starts"], steps == 0)
        assert torch.equal(rollout["truncated"], steps[:-1] == 20)
        expected = 2 - 2 * 0.5 ** steps[0]  # the discounted sum of that many rewards of 1
        going_on = steps[0] > 0  # a new episode discounts what was carried to nothing
        torch.testing.assert_close(rollout["carried"][going_on], expected[going_on])


@pytest.mark.slow
@pytest.mark.parametrize("settings", [ASYNC, CENTRAL], ids=["in workers", "central"])
def test_time_limits_are_bootstrapped_and_new_weights_reach_the_actors(fit, settings):
    quick = {"learning_rate": 3e-3, "normalize_reward": False, "num_frames": 6000, **settings}
    policy = load_policy(fit(env=tasks.TwoStates, gamma=0.5, **quick)["dir"])
    assert [policy.value([0]), policy.value([1])] == pytest.approx([0.5, 1], abs=0.06)
    assert fit(env=tasks.NameIt, log_interval=1000, **quick)["train/return"] > 0.9


@pytest.mark.slow
def test_impala_learns_and_its_actors_lag(fit):
    keep, preset = Keep(), {"rollout_steps": 20, "ppo_epoch": 1, "num_workers": 2}
    run = fit(algorithm="impala", num_frames=40_000, log_interval=5000, callbacks=[keep], **preset)
    assert max(row["train/return"] for row in rows(run["dir"])) > 100
    assert any(rollout["log_rhos"].abs().max() > 1e-3 for rollout in keep.rollouts)
    assert {"async/lag", "async/queue", "async/learner_wait", "async/actor_wait"} <= run.keys()


@pytest.mark.slow
def test_the_queue_and_the_lag_are_bounded(fit):
    class Dawdle(Callback):
        def on_update(self, run):
            time.sleep(0.05)

    settings = {"callbacks": [Dawdle()], "log_interval": 128, "num_frames": 1280, **ASYNC}
    found = rows(fit(actors={"queue": 4}, **settings)["dir"])
    assert max(row["async/queue"] for row in found) <= 8
    assert max(row["async/lag"] for row in found) > 1
    found = rows(fit(actors={"queue": 4, "max_lag": 1}, **settings)["dir"])
    assert max(row["async/lag"] for row in found) <= 1
    assert max(row["async/dropped"] for row in found) > 0


@pytest.mark.slow
def test_a_stuck_environment_holds_up_nobody(fit):
    keep = Keep()
    env_kwargs = {"fault": "hang", "at": 70}
    settings = {"num_envs": 2, "num_frames": 2000, "normalize_obs": False}
    assert fit(env=tasks.Faulty, env_kwargs=env_kwargs, callbacks=[keep], **ASYNC, **settings)
    assert len(keep.rollouts) == 32


@pytest.mark.parametrize(
    ("limits", "size"), [({"min_batch": 4, "timeout": 0.5}, 4), ({"max_batch": 1}, 2)]
)
def test_dynamic_batches_keep_to_their_limits(fit, limits, size):
    run = fit(**ASYNC, actors={"inference": "central", "queue": 50, **limits})
    assert run["async/batch"] == pytest.approx(size, abs=0.1)


@pytest.mark.slow
def test_a_curriculum_advances_and_failures_are_replayed(fit):
    watch, stages = Watch(), {"kind": "staged", "tasks": [1, 2, 3], "window": 20}
    run = fit(env=tasks.Level, curriculum=stages, num_frames=4000, callbacks=[watch], **ASYNC)
    assert run["curriculum/level"] == 2 and {each.task for each in watch.episodes} == {1, 2, 3}
    assert all(each.return_ == 4 * each.task for each in watch.episodes)
    watch = Watch()
    fit(env=tasks.Lottery, failure_buffer={"size": 50}, num_frames=4000, callbacks=[watch], **ASYNC)
    fresh = {each.seed: each.info["trace"] for each in watch.episodes if not each.replayed}
    replays = [each for each in watch.episodes if each.replayed]
    assert len(replays) > 50 and all(each.info["trace"] == fresh[each.seed] for each in replays)


def test_training_goes_on_during_a_pass_and_best_holds_the_weights_that_played(fit):
    watch = Watch()

    class Patient(Trainer):
        @classmethod
        def evaluate(cls, run):
            weight = run.agent.critic[0].weight.sum().item()
            while run.frames == 256 and len(watch.updates) < 4:
                time.sleep(0.01)
            return super().evaluate() | {"eval/mark": run.frames == 256, "eval/weight": weight}

    settings = {"eval_interval": 256, "best_metric": "eval/mark", "num_frames": 1024, **ASYNC}
    folder = fit(Patient, callbacks=[watch], eval_steps=5, **settings)["dir"]
    (row,) = [row for row in rows(folder) if row.get("eval/mark")]
    best = read_checkpoint(folder / "best.pt")
    assert row["eval/frames"] == best["frames"] == 256 < row["frames"]
    assert best["agent"]["critic.0.weight"].sum().item() == row["eval/weight"]


@pytest.mark.slow
def test_a_resume_keeps_the_episodes_in_progress_and_deals_no_seed_twice(fit, tmp_path, capsys):
    settings = {"env": "Pendulum-v1", "log_dir": tmp_path / "a", "save_interval": 1024}
    settings |= {"num_frames": 3072, "recurrent": "gru", "recurrent_size": 8, **ASYNC}
    before, after = Watch(), Watch()
    with pytest.raises(Crash):
        fit(callbacks=[before, KillAt(1152)], **settings)
    playing = {each["seed"] for each in checkpoint_of(tmp_path / "a")["sampler"]["playing"]}
    assert fit(callbacks=[after], **settings)["frames"] == 3072
    assert "fresh" not in capsys.readouterr().err
    assert {each.length for each in after.episodes} == {200}
    assert playing <= {each.seed for each in after.episodes}
    seeds = Counter(each.seed for each in before.episodes + after.episodes)
    assert {seed for seed in seeds if seeds[seed] > 1} <= playing


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", r"(?s)Environment 1 \(seed \d+, after.*on fire"),
        ("crash", "Environments 0 to 1 .* killed by SIGKILL"),
        ("hang", "Environments 0 to 1 .* env_timeout=1"),
        ("nan observation", "Environment 1 .* observation is not finite"),
        ("nan reward", "Environment 1 .* the reward is nan"),
    ],
)
def test_a_fault_in_an_actor_ends_the_run_and_leaves_no_process(fit, fault, message):
    others = psutil.Process(os.getpid()).children()
    with pytest.raises(UserError, match=message):
        fit(
            env=tasks.Faulty, env_kwargs={"fault": fault}, env_timeout=1, num_frames=None, **CENTRAL
        )
    assert psutil.Process(os.getpid()).children() == others


def test_a_fault_in_central_inference_ends_the_run(fit):
    class Fragile(torch.nn.Flatten):
        def forward(self, inputs):
            if inputs.max() > 3:
                raise Crash
            return inputs

    with pytest.raises(Crash):
        fit(env=tasks.Counting, encoder=Fragile(), normalize_obs=False, **ASYNC)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_workers": 0}, "sampler=async needs workers"),
        ({"vec_env": "dummy"}, "sampler=async needs workers"),
        ({"actors": {"inference": "workers"}, "backend": "torch"}, "=workers needs the fused"),
    ],
)
def test_what_it_cannot_do_is_refused(fit, settings, message):
    with pytest.raises(UserError, match=message):
        fit(**ASYNC | settings)


@pytest.mark.slow
def test_first_episodes_are_staggered_once_also_across_a_resume(fit, tmp_path):
    class Cuts(Watch):
        def __init__(self):
            super().__init__()
            self.lengths = []

        def on_rollout(self, run, rollouts):
            envs = rollouts.env_ids[rollouts.final_rows % rollouts.num_envs].tolist()
            lengths = rollouts.final_observations["vector"][:, 0].tolist()
            self.lengths += zip(envs, lengths, strict=True)

    cuts = Cuts()
    settings = {"env": tasks.Counting, "env_kwargs": {"length": 40}, "stagger_steps": 40}
    settings |= {"rollout_steps": 8, "log_dir": tmp_path / "a", "actors": {"max_lag": 10**6}}
    for frames in (32, 6400):
        fit(num_frames=frames, callbacks=[cuts], **settings, **ASYNC)
    assert sorted(each for each in cuts.lengths if each[1] != 40) == [(1, 10), (2, 20), (3, 30)]
    assert {episode.length for episode in cuts.episodes} == {40}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "settings"), [("raise", ASYNC), ("crash", CENTRAL), ("hang", ASYNC)]
)
def test_a_worker_is_restarted_and_its_environments_play_on(fit, capsys, fault, settings):
    class UntilBack(Watch):
        """Stops once the faulty environment has filled ten columns after its fault."""

        columns = 0

        def on_rollout(self, run, rollouts):
            steps = rollouts.observations["vector"][..., 0]
            assert torch.equal(rollouts.starts, steps == 0)
            if Path("once").exists():
                self.columns += (rollouts.env_ids == 1).sum()
            if self.columns >= 10:
                run.stop()

    watch, kwargs = UntilBack(), {"fault": fault, "marker": "once"}
    limits = {"worker_restarts": 1, "env_timeout": 2, "num_frames": None}
    run = fit(env=tasks.Faulty, env_kwargs=kwargs, callbacks=[watch], **limits, **settings)
    assert run["status"] == "stopped"
    assert capsys.readouterr().err.count("Restarting that") == 1
    assert {(each.length, each.return_) for each in watch.episodes} == {(7, 7)}
    # A restart that dealt seeds again would repeat many. Among thousands, a few meet by chance.
    assert len({each.seed for each in watch.episodes}) >= 0.999 * len(watch.episodes)


def test_a_worker_that_a_callback_finds_dead_is_restarted_until_none_are_left(fit, capsys):
    class Kill(Callback):
        def on_update(self, run):
            victim = run.envs.env_method("process", indices=0)[0][0]
            os.kill(victim, 9)
            assert run.envs.env_method("process", indices=0)[0][0] != victim

    with pytest.raises(UserError, match=r"Environments 0 to 1 .* killed by SIGKILL"):
        fit(env=tasks.Whereabouts, worker_restarts=2, callbacks=[Kill()], **ASYNC)
    assert capsys.readouterr().err.count("Restarting that worker") == 2


def test_a_replacement_that_dies_in_its_reset_ends_the_run(fit):
    class Doomed(tasks.Faulty):
        def begin(self):
            if self.at and Path("once").exists():
                os.kill(os.getpid(), 9)

    settings = {"env_kwargs": {"fault": "raise", "marker": "once"}, "num_frames": None}
    with pytest.raises(UserError, match=r"Environments 0 to 1.* killed by SIGKILL"):
        fit(env=Doomed, worker_restarts=3, restart_wait=0.3, **settings, **ASYNC)


def test_a_value_that_is_not_finite_is_no_cause_for_a_restart(fit):
    with pytest.raises(UserError, match="observation is not finite"):
        faulty = {"env": tasks.Faulty, "env_kwargs": {"fault": "nan observation"}}
        fit(worker_restarts=1, num_frames=None, **faulty, **ASYNC)
