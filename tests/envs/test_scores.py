"""The reported return is the game's own, whatever is learnt from."""

from functools import partial

import ale_py  # noqa: F401 (registers the ids)
import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor, VecNormalize

from briskrl import Callback
from briskrl.envs.adapters import adapt
from briskrl.migrations import FIRST_KEYS
from briskrl.spaces.layout import Encoding
from briskrl.storage.checkpoints import pack, write_checkpoint
from tests.envs import quirks
from tests.helpers import Watch, checkpoint_of

wrappers, vector = gym.wrappers, gym.vector


class Rewards(Watch):
    def on_start(self, run):
        self.seen, self.endings = set(), 0

    def on_rollout(self, run, rollouts):
        self.seen |= set(rollouts.real(rollouts.rewards).tolist())
        self.endings += int(rollouts.real(rollouts.terminated).sum())


def lives():
    return quirks.EndsAtEachLife(Monitor(quirks.Lives()))


SOURCES = {
    "NormalizeReward": lambda: wrappers.NormalizeReward(quirks.Lives()),
    "ClipReward": lambda: wrappers.ClipReward(Monitor(quirks.Lives()), -1, 1),
    "lives": quirks.monitored_lives,
    "VecNormalize": lambda: VecNormalize(DummyVecEnv([quirks.Lives] * 4)),
    "a monitor outside": lambda: VecMonitor(VecNormalize(DummyVecEnv([quirks.Lives] * 4))),
    "a monitor inside": lambda: VecNormalize(make_vec_env(quirks.Lives, 4)),
    "lives in a DummyVecEnv": lambda: DummyVecEnv([lives] * 4),
    "lives in a SubprocVecEnv": lambda: SubprocVecEnv([lives] * 4, "fork"),
    "lives in a SyncVectorEnv": lambda: vector.SyncVectorEnv([quirks.monitored_lives] * 4),
    "lives in an AsyncVectorEnv": lambda: vector.AsyncVectorEnv([quirks.monitored_lives] * 4),
    "a vector wrapper": lambda: wrappers.vector.NormalizeReward(
        vector.SyncVectorEnv([quirks.Lives] * 4)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SOURCES)
def test_the_true_return_is_reported(fit, name):
    watch = Rewards()
    run = fit(env=SOURCES[name], callbacks=[watch], eval_interval=256, eval_episodes=6)
    assert {(each.return_, each.length) for each in watch.episodes[4:]} == {(60, 12)}
    assert (run["eval/return"], run["eval/length"]) == (60, 12)
    assert 5 not in watch.seen
    assert (watch.endings > 2 * len(watch.episodes)) == ("lives" in name)


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["lockstep", "async"])
def test_games_are_scored_in_workers(fit, sampler):
    run = fit(env=quirks.monitored_lives, num_workers=2, sampler=sampler, eval_interval=256)
    assert run["train/return"] == run["eval/return"] == 60


def test_an_episode_that_a_wrapper_ends_outside_the_monitor_is_reported(fit):
    run = fit(env=lambda: Monitor(quirks.Lives()), max_episode_steps=5, eval_interval=512)
    assert run["train/return"] == run["eval/return"] == 25


def test_a_vector_wrappers_statistics_survive_a_resume(fit):
    built = []

    def make():
        built.append(SOURCES["VecNormalize"]())
        return built[-1]

    for frames in (512, 640):
        fit(env=make, log_dir="a", num_frames=frames, normalize_obs=False)
    for name in ("obs_rms", "ret_rms"):
        assert getattr(built[-1], name).count >= getattr(built[0], name).count + 128 > 640


@pytest.mark.parametrize(
    "env", [SOURCES["VecNormalize"], lambda: wrappers.NormalizeObservation(quirks.Lives())]
)
def test_a_wrapper_with_running_statistics_is_named_with_the_remedy(fit, env, capsys):
    run = fit(env=env, html_report=True)
    (line,) = [each for each in capsys.readouterr().err.splitlines() if "neither saved" in each]
    assert "Normalize" in line and "normalize_obs" in line
    assert "neither saved" in (run["dir"] / "report.html").read_text()


def play(env, steps=1500):
    """Return the sum of the rewards that are learnt from, the lives, and the games' scores."""
    envs, generator = adapt(env, Encoding(), seed=0), np.random.default_rng(0)
    envs.reset()
    total, endings = 0, []
    while not any(ending.score for ending in endings):
        actions = envs.layout.actions.draw_at_random(generator, 1, None)
        endings += [each for each in envs.step(actions) if not each.void]
        total += envs.buffers.rewards.item()
        assert (steps := steps - 1)
    envs.close()
    return total, len(endings), endings[-1].score.return_


def envpool_game():
    import envpool

    options = {"episodic_life": True, "reward_clip": True, "num_envs": 1}
    return envpool.make("SpaceInvaders-v5", env_type="gymnasium", **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "lives"),
    [
        (partial(make_atari_env, "SpaceInvadersNoFrameskip-v4"), 3),
        (partial(gym.make_vec, "ALE/SpaceInvaders-v5", 1), 1),
        (envpool_game, 3),
    ],
)
def test_an_atari_game_has_its_score(make, lives):
    hits, episodes, score = play(make())
    assert episodes == lives and score % 5 == 0 and 0 < 5 * hits <= score


@pytest.mark.slow
@pytest.mark.parametrize("env", ["ALE/SpaceInvaders-v5", "envpool:SpaceInvaders-v5"])
def test_the_atari_preset_learns_from_lives_and_signs_and_reports_games(fit, env):
    class Cheap(Callback):
        passes = ()

        def on_evaluation(self, run, metrics):
            self.passes += (metrics["eval/return"],)

    watch, evaluations = Rewards(), Cheap()
    fit(
        experiment="atari",
        env=env,
        encoder="mlp",
        normalize_obs=False,
        num_envs=1,
        rollout_steps=256,
        num_frames=1024,
        ppo_epoch=1,
        learning_rate=0,
        eval_interval=1024,
        eval_episodes=1,
        callbacks=[watch, evaluations],
    )
    assert watch.seen == {0, 1} and watch.endings >= 3 * len(watch.episodes) > 0
    assert all(each.return_ % 5 == 0 and each.length > 200 for each in watch.episodes)
    first, last = evaluations.passes
    assert first == last > 0 and first % 5 == 0


def test_envpools_first_mask_is_that_of_the_new_episode():
    import envpool

    envs = adapt(envpool.make("Knapsack-v1", env_type="gymnasium", num_envs=2), Encoding(), 0)
    envs.reset()
    generator, masks, endings = np.random.default_rng(0), envs.buffers.observations["mask"], []
    while not endings:
        endings = envs.step(envs.layout.actions.draw_at_random(generator, 2, masks))
    assert masks[endings[0].env].all()


def test_a_vec_env_without_seed_has_attr_and_reset_infos_trains(fit):
    class Bare(DummyVecEnv):
        def seed(self, seed=None):
            raise AttributeError("seed")

        def has_attr(self, name):
            raise AttributeError("has_attr")

        def step_wait(self):
            self.reset_infos = [{}] * self.num_envs
            try:
                return super().step_wait()
            finally:
                del self.reset_infos

        def reset(self):
            self.reset_infos = [{}] * self.num_envs
            try:
                return super().reset()
            finally:
                del self.reset_infos

    assert fit(env=lambda: Bare([quirks.Lives] * 4))["train/return"] == 60


def test_a_wrapper_in_another_process_is_named(fit, capsys):
    fit(env=SOURCES["NormalizeReward"], vec_env="subproc", num_envs=2)
    assert "those of NormalizeReward, and not the game's" in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_that_the_first_releases_atari_preset_started_keeps_its_settings(fit):
    small = {"experiment": "atari", "encoder": "mlp", "num_envs": 1, "minibatch_size": 32}
    old = {"atari_protocol": False, "normalize_reward": True, "clip_value": False}
    folder = fit(**small, **old, backend="torch", num_frames=32)["dir"]
    state = checkpoint_of(folder)
    del state["provenance"], state["probes"]
    state["settings"] = {k: v for k, v in state["settings"].items() if k in FIRST_KEYS}
    write_checkpoint(folder / "checkpoint.pt", pack(state))
    fit(**small, backend="torch", num_frames=64, log_dir=folder)
    assert old.items() <= checkpoint_of(folder)["settings"].items()
