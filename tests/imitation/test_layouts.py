"""The same episodes, as each library writes them; and files that contradict themselves."""

import json
import pickle
import types
from pathlib import Path

import gymnasium as gym
import h5py
import minari
import numpy as np
import pyarrow as pa
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env

from briskrl import UserError, train
from briskrl.datasets.contract import Expected
from briskrl.datasets.loading import load_dataset
from briskrl.spaces.layout import Layout

LIMIT, LENGTHS = 12, np.array([12, 5, 12, 12, 7, 12])
LAYOUT = Layout(spaces.Box(-99, 99, (2,)), spaces.Box(-1, 1, (1,)))
_RANDOM = np.random.default_rng(0)
WALKS = [9 * _RANDOM.normal(size=2) + _RANDOM.normal(size=(n + 1, 2)).cumsum(0) for n in LENGTHS]
BEFORE, AFTER = (np.concatenate([x[part] for x in WALKS]) for part in (np.s_[:-1], np.s_[1:]))
ACTIONS, REWARDS = _RANDOM.uniform(-1, 1, (len(BEFORE), 1)), _RANDOM.random(len(BEFORE))
DONE, TERMINAL = np.zeros((2, len(BEFORE)), bool)
DONE[LENGTHS.cumsum() - 1], TERMINAL[LENGTHS.cumsum() - 1] = True, LENGTHS < LIMIT
TIMEOUT = DONE & ~TERMINAL
STEPS = {"observations": BEFORE, "actions": ACTIONS, "rewards": REWARDS}
INDICES = LENGTHS.cumsum()[:-1]


def read(name, limit=LIMIT, layout=LAYOUT, **options):
    return load_dataset(name, layout, expected=Expected(limit, **options))


def npz(**arrays):
    np.savez("data.npz", **arrays)
    return "data.npz"


def hdf5(**arrays):
    with h5py.File("data.hdf5", "w") as file:
        for name, array in arrays.items():
            file[name] = array
    return "data.hdf5"


def pickled(value):
    Path("data.pkl").write_bytes(pickle.dumps(value))
    return "data.pkl"


def d3rlpy():
    arrays = {"num_episodes": len(LENGTHS), "version": "2.1"}
    for name, array in STEPS.items():
        arrays |= {f"{name}_{n}": each for n, each in enumerate(np.split(array, INDICES))}
    return hdf5(**arrays, **{f"terminated_{n}": x < LIMIT for n, x in enumerate(LENGTHS)})


def trajectories():
    columns = WALKS, np.split(ACTIONS, INDICES), np.split(REWARDS, INDICES)
    return [
        {"obs": obs, "acts": acts, "rews": rews, "terminal": True}
        for obs, acts, rews in zip(*columns, strict=True)
    ]


def arrow():
    rows = [{k: np.asarray(x).tolist() for k, x in each.items()} for each in trajectories()]
    table = pa.Table.from_pylist(rows)
    Path("data").mkdir()
    with pa.ipc.new_stream("data/0.arrow", table.schema) as stream:
        stream.write_table(table)
    Path("data/state.json").write_text(json.dumps({"_data_files": [{"filename": "0.arrow"}]}))
    return "data"


SHIFTED = np.roll(BEFORE, -1, 0)
WITH_FINALS = {
    "SB3's names": lambda: npz(**STEPS, next_observations=AFTER, dones=DONE, timeouts=TIMEOUT),
    "old Gym": lambda: npz(**STEPS, next_observations=AFTER, dones=DONE),
    "mixed precision": lambda: npz(
        **STEPS, next_observations=AFTER.astype("f4"), terminals=TERMINAL, timeouts=TIMEOUT
    ),
    "D4RL v2": lambda: hdf5(
        **STEPS,
        **{"infos/qpos": BEFORE, "metadata/algorithm": "SAC"},
        next_observations=AFTER,
        terminals=TERMINAL,
        timeouts=TIMEOUT,
    ),
    "a pickled dictionary": lambda: pickled(STEPS | {"next_obs": AFTER, "terminals": TERMINAL}),
    "imitation's npz": lambda: npz(
        obs=np.concatenate(WALKS), acts=ACTIONS, rews=REWARDS, indices=INDICES, terminal=LENGTHS > 0
    ),
    "imitation's pickle": lambda: pickled([types.SimpleNamespace(**x) for x in trajectories()]),
    "imitation's folder": arrow,
}
WITHOUT_FINALS = {
    "early D4RL": lambda: hdf5(**STEPS, terminals=TERMINAL),
    "shifted observations": lambda: npz(**STEPS, next_observations=SHIFTED, terminals=TERMINAL),
    "a vector environment's": lambda: npz(**STEPS, next_observations=SHIFTED, dones=DONE),
    "d3rlpy 1": lambda: hdf5(**STEPS, terminals=TERMINAL, episode_terminals=DONE),
    "d3rlpy 2": d3rlpy,
    "flags that agree": lambda: npz(
        **STEPS,
        terminations=TERMINAL,
        truncations=TIMEOUT,
        masks=1.0 - TERMINAL,
        episode_ends=LENGTHS.cumsum(),
        episode_returns=REWARDS[:6],
        episode_id=np.repeat(np.arange(6), LENGTHS),
        success=REWARDS > 0.9,
    ),
}


@pytest.mark.parametrize("name", WITH_FINALS | WITHOUT_FINALS)
def test_each_layout_gives_the_same_episodes(name):
    dataset = read((WITH_FINALS | WITHOUT_FINALS)[name]())
    assert dataset.lengths.tolist() == LENGTHS.tolist()
    assert dataset.terminated.tolist() == (LENGTHS < LIMIT).tolist()
    assert dataset.has_finals == (name in WITH_FINALS)
    seen, steps = dataset.observations["vector"], dataset.steps
    np.testing.assert_allclose(seen[steps], BEFORE, 1e-6)
    np.testing.assert_allclose(dataset.actions[steps], ACTIONS, 1e-6)
    np.testing.assert_allclose(dataset.rewards[steps], REWARDS, 1e-6)
    assert not dataset.has_finals or np.allclose(seen[steps + 1], AFTER)


@pytest.mark.parametrize(
    ("arrays", "limit", "message"),
    [
        ({"next_obs": AFTER, "dones": np.roll(DONE, 1)}, 12, "by dones.*one step away"),
        ({"next_obs": AFTER[::-1], "timeouts": TIMEOUT}, 12, "by timeouts.*not the following"),
        ({"next_obs": BEFORE, "dones": DONE}, 12, "copies of its observations"),
        ({"terminals": TERMINAL}, 10, "by terminals.*time limit is 10"),
        ({"terminals": TERMINAL}, 20, "by terminals.*time limit is 20"),
        ({"terminals": TERMINAL, "timeouts": TIMEOUT}, 6, "terminals and timeouts.*limit is 6"),
        ({"terminals": DONE, "timeouts": TIMEOUT}, 12, "terminals is true wherever its timeouts"),
        ({"dones": DONE}, None, "dones ends 4 episodes after exactly 12"),
        ({"terminals": TERMINAL, "is_last": DONE}, None, "is_last seems to mark"),
        ({"is_first": np.roll(DONE, 1)}, None, "is_first seems to mark"),
        ({"masks": 1.0 - DONE}, None, "masks seems to mark"),
        ({"fin": DONE}, None, "fin seems to mark"),
        ({"episode_ends": LENGTHS.cumsum()}, None, "episode_ends seems to mark"),
        ({"traj_id": np.repeat(np.arange(6), LENGTHS)}, None, "traj_id seems to mark"),
    ],
)
def test_a_contradiction_is_refused_with_its_arrays(arrays, limit, message):
    with pytest.raises(UserError, match=message):
        read(npz(**STEPS, **arrays), limit)
    assert len(load_dataset("data.npz", LAYOUT, expected=None).steps) == len(BEFORE)


@pytest.mark.parametrize("lag", [0, 1, 20])
def test_without_next_observations_the_marks_are_held_to_the_resets(lag):
    random = np.random.default_rng(1)
    walks = 20 * random.normal(size=(12, 1, 2)) + random.normal(size=(12, 50, 2)).cumsum(1) / 3
    marks = np.roll(np.arange(600) % 50 == 49, -lag)
    npz(observations=walks.reshape(600, 2), actions=np.zeros((600, 1)), timeouts=marks)
    if lag:
        with pytest.raises(UserError, match=r"by timeouts.*do not end where they jump"):
            read("data.npz", 50)
    else:
        assert read("data.npz", 50).lengths.tolist() == [50] * 12


def played(count=4, steps=150):
    """Return Pendulum's transitions, by step and then by environment."""
    envs, rows = make_vec_env("Pendulum-v1", count, 0, env_kwargs={"max_episode_steps": 50}), []
    before, random = envs.reset(), np.random.default_rng(0)
    for _ in range(steps):
        actions = random.uniform(-2, 2, (count, 1))
        after, _, dones, infos = envs.step(actions)
        finals = [x.get("terminal_observation", y) for x, y in zip(infos, after, strict=True)]
        rows.append((before, actions, np.array(finals), dones))
        before = after
    arrays = map(np.concatenate, zip(*rows, strict=True))
    return dict(zip(("obs", "acts", "next_obs", "timeouts"), arrays, strict=True))


PENDULUM = Layout(spaces.Box(-8, 8, (3,)), spaces.Box(-2, 2, (1,)))


def test_swapped_observations_and_inverted_flags_are_refused():
    obs, acts, after, done = played(1, 400).values()
    with pytest.raises(UserError, match="arrays are swapped"):
        read(npz(obs=after, acts=acts, next_obs=obs, dones=done), 50, PENDULUM)
    for more in ({}, {"next_obs": after}):
        with pytest.raises(UserError, match="dones seems to be inverted"):
            read(npz(obs=obs, acts=acts, dones=~done, **more), 50, PENDULUM)
        assert len(read(npz(obs=obs, acts=acts, dones=done, **more), 50, PENDULUM).lengths) == 8


@pytest.mark.parametrize("count", [2, 7])
def test_environments_in_turn_need_their_next_observations(count):
    arrays = played(count)
    dataset = read(npz(**arrays), 50, PENDULUM)
    np.testing.assert_array_equal(
        dataset.observations["vector"][dataset.steps + 1], arrays["next_obs"]
    )
    del arrays["next_obs"]
    with pytest.raises(UserError, match=f"{count} environments in turn"):
        read(npz(**arrays), None, PENDULUM)
    with pytest.raises(UserError, match=f"every {count} steps, which is the time limit"):
        read(npz(**arrays), count, PENDULUM)


def test_shuffled_transitions_are_episodes_of_one_step():
    order = np.random.default_rng(0).permutation(400)
    arrays = {name: each[order] for name, each in played(1, 400).items()}
    dataset = read(npz(**arrays), 50, PENDULUM)
    np.testing.assert_array_equal(
        dataset.observations["vector"][dataset.steps + 1], arrays["next_obs"]
    )
    assert not dataset.terminated.any()


def test_cloning_single_steps_needs_no_episodes():
    arrays = played()
    settings = {"env": "Pendulum-v1", "algorithm": "bc", "num_frames": 1, "use_wandb": False}
    settings["dataset"] = {"path": npz(obs=arrays["obs"], acts=arrays["acts"])}
    assert train(**settings)["frames"]
    with pytest.raises(UserError, match="4 environments in turn"):
        train(**settings, recurrent="gru")


def test_a_buffer_that_has_wrapped_invents_no_termination():
    envs = make_vec_env("Pendulum-v1", 2, 0, env_kwargs={"max_episode_steps": 7})
    options = {"replay_buffer_kwargs": {"handle_timeout_termination": False}}
    model = SAC("MlpPolicy", envs, buffer_size=60, learning_starts=999, **options).learn(100)
    model.save_replay_buffer("buffer.pkl")
    assert not read("buffer.pkl", 7, PENDULUM).terminated.any()


def test_normalised_observations_are_refused_where_the_bounds_show_it():
    layout = Layout(spaces.Box(-1, 1, (2,)), LAYOUT.action_space)
    angles = np.linspace(0, 30, 300)
    raw, actions = np.column_stack([np.cos(angles), np.sin(angles)]), np.zeros((300, 1))
    assert len(read(npz(observations=raw, actions=actions), None, layout).steps) == 300
    with pytest.raises(UserError, match="seems to be normalised"):
        read(npz(observations=raw / raw.std(0), actions=actions), None, layout)


def test_cloning_does_not_ask_how_an_episode_ended():
    assert len(read(npz(**STEPS, dones=DONE), None, needs_terminations=False).lengths) == 6


@pytest.mark.parametrize("as_arrays", [False, True])
@pytest.mark.parametrize("size", [60, 400])
def test_an_sb3_buffer_holds_the_steps_that_were_played(size, as_arrays):
    played = set()

    class Noted(gym.Wrapper):
        def step(self, action):
            result = super().step(action)
            played.add((round(float(action[0]), 3), float(result[0][2])))
            return result

    envs = make_vec_env(lambda: Noted(gym.make("Pendulum-v1", max_episode_steps=7)), 2, seed=0)
    model = SAC("MlpPolicy", envs, buffer_size=size, learning_starts=999, seed=0).learn(100)
    model.save_replay_buffer(name := "buffer.pkl")
    if as_arrays:
        names = "observations", "next_observations", "actions", "rewards", "dones", "timeouts"
        name = npz(**{each: getattr(model.replay_buffer, each) for each in names})
    dataset = read(name, 7, Layout(envs.observation_space, envs.action_space))
    assert len(dataset.steps) == min(size, 100) and not dataset.terminated.any()
    actions = {speed: action for action, speed in played}
    speeds = dataset.observations["vector"][dataset.steps + 1, 2].tolist()
    np.testing.assert_allclose(
        dataset.actions[dataset.steps, 0], [*map(actions.get, speeds)], 0, 1e-3
    )


@pytest.mark.filterwarnings("ignore")
def test_minaris_jpeg_is_named_and_refused_for_codes(capsys):
    layout = Layout(spaces.Box(0, 255, (32, 32), np.uint8), spaces.Discrete(2))

    def stored(name, brightest, terminations=(False, True), rows=3):
        grids = np.zeros((rows, 32, 32), np.uint8)
        grids[:, 8:16, 8:16] = brightest
        flags = {"terminations": list(terminations), "truncations": [False, False]}
        episode = EpisodeBuffer(observations=grids, actions=[0, 1], rewards=[0, 1], **flags)
        both = {"observation_space": layout.observation_space, "action_space": layout.action_space}
        minari.create_dataset_from_buffers(name, [episode], **both)
        return name

    assert read(stored("my/picture-v0", 255), layout=layout).lengths == [2]
    assert "stored as JPEG" in capsys.readouterr().err
    with pytest.raises(UserError, match="jpeg_encoding=False"):
        read(stored("my/codes-v0", 9), layout=layout)
    with pytest.raises(UserError, match="terminations are true at step 0"):
        read(stored("my/going-v0", 255, (True, True)), layout=layout)
    with pytest.raises(UserError, match="has 2 observations for 2 steps"):
        read(stored("my/short-v0", 255, rows=2), layout=layout)


def test_a_run_holds_its_dataset_to_the_environments_time_limit(fit):
    arrays = {"obs": np.random.default_rng(0).random((90, 3)), "acts": np.zeros((90, 1))}
    settings = {"env": "Pendulum-v1", "max_episode_steps": 40, "reward_model": "gail"}
    with pytest.raises(UserError, match="90 steps, and the environment's time limit is 40"):
        fit(**settings, dataset={"path": npz(**arrays)})
    assert fit(**settings, dataset={"path": "data.npz", "check": False}, num_frames=1)["frames"]
