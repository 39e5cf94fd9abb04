"""The seam of reward models, with every kind of learner."""

import numpy as np
import pytest
import torch
import yaml

from briskrl import Callback, RewardModel, Trainer, UserError
from tests import tasks
from tests.helpers import Crash, KillAt, Watch, checkpoint_of, have_same_weights, timeless_rows
from tests.imitation.tasks import Formula, Paid, PlainCounts

FORMULA = {"_target_": "tests.imitation.tasks.Formula", "factor": 2.0}


def formula(before, action, terminated, updates):
    """In `Ending`, whose observation counts its steps."""
    return before + 10 * (before + 1) + 100 * action + 1000 * terminated + updates


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "num_workers"), [("fused", 1), ("torch", 0)])
@pytest.mark.usefixtures("torch_in_workers")
def test_ppo_reads_the_mix_and_reports_the_environments_own_return(fit, backend, num_workers):
    paid = []

    class Checks(Callback):
        def on_rollout(self, run, rollouts):
            before, actions = rollouts.observations["vector"][:-1, :, 0], rollouts.actions[..., 0]
            paid.append(2 * formula(before, actions, actions == 1, len(paid)))
            assert torch.equal(rollouts.rewards, 0.5 * paid[-1] + 3)

    watch = Watch()
    own = {"reward_model_weight": 0.5, "env_reward_weight": 3, "num_workers": num_workers}
    own |= {"backend": backend, "log_interval": 10_000}
    run = fit(env=Paid, reward_model=FORMULA, callbacks=[Checks(), watch], **own)
    assert run["reward_model/reward"] == pytest.approx(torch.stack(paid).mean().item())
    assert all(each.return_ == each.length for each in watch.episodes)
    assert watch.run.reward_model.seen == [128] * 4


def test_the_model_sees_actions_as_the_environment_got_them(fit):
    seen = []

    class Keeps(Formula):
        def update(self, experience):
            seen.append(experience.actions)

    fit(env="Pendulum-v1", log_std_init=2, reward_model=Keeps, num_frames=1, backend="torch")
    assert (seen[0].min(), seen[0].max()) == (-2, 2)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["dqn", "r2d1"])
def test_a_replayed_step_is_paid_by_the_model_of_the_time_it_is_drawn(learn, algorithm):
    watch = Watch()
    own = {"gamma": 0.5, "replay_buffer": {"n_step": 2, "size": 1000}, "env_reward_weight": 3}
    run = learn(algorithm, env=Paid, reward_model=Formula, callbacks=[watch], **own)
    assert run["backend"] == "fused" and sum(watch.run.reward_model.seen) == 400
    buffer = watch.run.learner.replay_buffer
    ring, rows = buffer.ring, np.flatnonzero(buffer.ring.is_drawable)
    assert set(ring.get("rewards", np.flatnonzero(ring.slots.tensors["is_step"]))) == {1}

    def paid(row):
        if not ring.get("is_step", row):
            return 0
        action = ring.get("actions", row)[0]
        return formula(ring.get("vector", row)[0], action, action == 1, updates=2) + 3

    batch = buffer.reader({"rows": torch.tensor(rows)}, None)
    if algorithm == "r2d1":
        rows = (rows + np.arange(2, 6)[:, None]).ravel()  # after the burn-in
    expected = [paid(row) + 0.5 * paid(row + 1) if ring.get("is_step", row) else 0 for row in rows]
    assert batch.returns.flatten().tolist() == expected


def same(first, second):
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(same(first[k], second[k]) for k in first)
    return np.array_equal(first, second)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "model"),
    [
        ("ppo", {"reward_model": "gail", "gail": {"spectral_norm": True, "buffer_size": 100}}),
        ("ppo", {"reward_model": "rnd", "rnd": {"updates_per_frame": 0.03}}),
        ("ppo", {"reward_model": PlainCounts}),
        ("dqn", {"reward_model": "gail", "gail": {"inputs": "final"}}),
        ("sac", {"reward_model": "rnd"}),
    ],
    ids=["gail", "rnd", "plain Python", "gail with dqn", "rnd with sac"],
)
def test_a_run_continues_exactly(fit, learn, balancing, algorithm, model, capsys):
    own = {"num_frames": 600, "save_interval": 200, "log_interval": 200, **model}
    if model["reward_model"] == "gail":
        own["dataset"] = balancing

    def start(**more):
        return fit(**own | more) if algorithm == "ppo" else learn(algorithm, **own | more)

    whole = start()["dir"]
    if isinstance(model["reward_model"], str):
        assert "PyTorch" not in capsys.readouterr().err
    with pytest.raises(Crash):
        start(log_dir="cut", callbacks=[KillAt(380)])
    assert 0 < checkpoint_of("cut")["frames"] < 380
    start(log_dir="cut", callbacks=[])
    assert have_same_weights(whole, "cut") and timeless_rows(whole) == timeless_rows("cut")
    assert same(*(checkpoint_of(each)["reward_model"]["model"] for each in (whole, "cut")))


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        {"reward_model": "gail"},
        {"reward_model": "gail", "gail": {"inputs": "pairs", "spectral_norm": True}},
        {"reward_model": "rnd", "rnd": {"updates_per_frame": 0.03}},
    ],
    ids=["action", "pairs", "rnd"],
)
def test_the_tape_learns_what_pytorch_does(fit, swinging, model):
    own = {"env": "Pendulum-v1", "learning_rate": 0, **model}
    if model["reward_model"] == "gail":
        own["dataset"] = swinging
    ours, theirs = (fit(backend=each, **own) for each in ("fused", "torch"))
    for key in ("reward_model/reward", "reward_model/loss", "reward_model/grad_norm"):
        assert ours[key] == pytest.approx(theirs[key], rel=2e-3)


def test_a_model_from_the_hook_learns_by_its_own_loss(fit, backend):
    class Forecast(RewardModel):
        def __init__(self, rate):
            super().__init__()
            self.guess = torch.nn.Parameter(torch.zeros(()))
            self.optimizer = torch.optim.SGD(self.parameters(), rate)

        def forward(self, experience):
            return self.guess.expand(experience.size)

        def loss(self, batch):
            error = (self(batch) - batch.next_observations["vector"][:, 0]).square().mean()
            return error, {"error": error}

        def update(self, experience):
            self.learn(experience.take(slice(0, 12)))  # three steps of each environment

    class Mine(Trainer):
        @classmethod
        def build_reward_model(cls, rate=0.1):
            return Forecast(rate)

    run = fit(Mine, env=tasks.Three, rate=0.25, log_interval=1, backend=backend)
    assert [row["reward_model/reward"] for row in timeless_rows(run["dir"])] == [0, 1, 1.5, 1.75]


def test_what_a_checkpoint_cannot_hold_is_named(fit, capsys):
    model = Formula()
    model.dice = iter(range(6))
    fit(reward_model=model, num_frames=1, backend="torch")
    assert "would lose: any change in Formula.dice." in capsys.readouterr().err


def test_with_replay_a_bad_reward_is_blamed_and_an_idle_normaliser_is_named(learn, capsys):
    own = {"env_reward_weight": 0, "normalize_reward": True, "backend": "torch"}
    with pytest.raises(UserError, match="Formula pays a reward that is not finite"):
        learn("dqn", reward_model=Formula(np.nan), **own)
    assert "nothing uses normalize_reward" in capsys.readouterr().err


def test_what_is_no_sound_model_is_refused(fit):
    class Column(Formula):
        def forward(self, experience):
            return super().forward(experience)[:, None]

    class Counts(Formula):
        def forward(self, experience):
            self.updates += 1
            return super().forward(experience)

    for model, message in [
        (Column, r"shape \(batch,\), not \(3, 1\)"),
        (Counts, "changes updates"),
        (Formula(np.nan), "not finite"),
        (torch.nn.Identity, "must be a briskrl.RewardModel"),
        ("gial", "Did you mean gail"),
        ("gail", "needs dataset.path"),
    ]:
        with pytest.raises(UserError, match=message):
            fit(reward_model=model, backend="torch")
    with pytest.raises(UserError, match="weight of 0"):
        fit(reward_model=Formula, reward_model_weight=0, env_reward_weight=0)
    with pytest.raises(UserError, match="no game"):
        fit(reward_model="rnd", env="openspiel:tic_tac_toe", backend="torch")


def test_keys_of_another_model_are_not_recorded(fit, capsys):
    own = {"gail": {"inputs": "pairs"}, "num_frames": 1, "backend": "torch"}
    with_rnd, without = fit(reward_model="rnd", **own), fit(reward_model_weight=2, **own)
    said = capsys.readouterr().err
    assert "nothing uses gail.inputs" in said and "uses reward_model_weight, gail.inputs" in said
    keys = [
        set(yaml.safe_load((x["dir"] / "config.yaml").read_text())) for x in (with_rnd, without)
    ]
    assert keys[0] - keys[1] == {"rnd", "reward_model", "reward_model_weight", "env_reward_weight"}
    assert "gail" not in keys[0]
