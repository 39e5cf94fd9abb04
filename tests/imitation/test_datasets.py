"""Recording datasets, and reading those that others have written."""

import json
import pickle
import zipfile
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

from briskrl import UserError, memory, train
from briskrl.datasets.loading import load_dataset
from briskrl.spaces.layout import Encoding, Layout
from briskrl.spaces.tree import leaves, pick
from tests import tasks
from tests.imitation.tasks import Everything

QUIET = {"use_wandb": False, "html_report": False}
LINE = Layout(spaces.Box(-99, 99, (1,)), spaces.Discrete(3))
# Two episodes: 0, 1, 2 terminates, and 10, 11, 12, 13 is truncated.
STEPS = {"actions": [0, 1, 2, 0, 1], "rewards": [1, 2, 3, 4, 5]}
ENDS = {"terminations": [0, 1, 0, 0, 0], "truncations": [0, 0, 0, 0, 1]}
BEFORE, AFTER = np.float32([[0], [1], [10], [11], [12]]), np.float32([[1], [2], [11], [12], [13]])


def record(source, path, **settings):
    return train(mode="record", load_path=source, dataset={"path": path}, **QUIET | settings)


def read(layout=LINE, **arrays):
    np.savez("data.npz", **arrays)
    return load_dataset("data.npz", layout)


@pytest.mark.slow
@pytest.mark.parametrize("mask_in", ["info", "observation"])
def test_a_recording_holds_what_the_environment_gave_in_every_kind_of_space(fit, mask_in):
    own = {"env": "tests.imitation.tasks:Everything", "env_kwargs": {"mask_in": mask_in}}
    run = fit(**own, num_frames=1, rollout_steps=2, backend="torch", observe_previous_action=True)
    how = {"eval_episodes": 5, "eval_num_envs": 2, "eval_deterministic": False}
    summary = record(run["dir"], "mine/all-v0", **how)
    record(run["dir"], "all.npz", **how)

    theirs, env = minari.load_dataset("mine/all-v0"), Everything(mask_in)
    assert summary["dataset"] == str(Path("minari/mine/all-v0").absolute())
    assert (theirs.observation_space, theirs.action_space) == (
        env.observation_space,
        env.action_space,
    )
    seeds = [each["seed"] for each in theirs.storage.get_episode_metadata(range(5))]
    for seed, episode in zip(seeds, theirs, strict=True):
        results = [env.reset(seed=seed)]
        for step in range(len(episode)):
            results.append(env.step({key: each[step] for key, each in episode.actions.items()}))
            recorded = episode.rewards[step], episode.terminations[step], episode.truncations[step]
            assert results[-1][1:4] == recorded
        for step, (observation, *_) in enumerate(results):
            for path, _ in leaves(env.observation_space):
                found = pick(episode.observations, path)[step]
                is_unread = path == ("action_mask",) and step and results[step][2]  # terminated
                assert is_unread or np.array_equal(found, pick(observation, path)), path
    assert summary["eval/return"] == pytest.approx(np.mean([x.rewards.sum() for x in theirs]))

    encoding = Encoding(text_length=32, observe_previous_action=True)
    layout = Layout(env.observation_space, env.action_space, encoding, offers_masks=True)
    first, second = (load_dataset(name, layout) for name in ("mine/all-v0", "all.npz"))
    assert first.digest() == second.digest() and 0 < first.terminated.sum() < 5
    assert (first.observations["mask"][first.steps].sum(axis=1) == 2).all()
    previous = first.observations["previous_action"]
    assert np.array_equal(previous[first.steps + 1, :-1], first.actions[first.steps])
    assert not previous[first.firsts].any()


def test_a_recording_has_seeds_of_its_own_and_replaces_nothing(fit):
    run = fit(num_frames=1, backend="torch")
    played = train(mode="eval", load_path=run["dir"], log_dir=run["dir"], **QUIET)
    recorded = record(run["dir"], None, log_dir=run["dir"], eval_steps=4)
    seeds = [
        {line.split(",")[0] for line in Path(each["log_dir"], "episodes.csv").read_text().split()}
        for each in (played, recorded)
    ]
    assert seeds[0] & seeds[1] == {"seed"}
    folder = Path(recorded["dataset"])
    assert [x.truncations.tolist() for x in minari.MinariDataset(folder / "data")] == [
        [0, 0, 0, 1]
    ] * 10
    with pytest.raises(UserError, match="exists, and is kept"):
        record(run["dir"], folder)


def test_a_vector_environment_is_recorded_without_its_filler_steps(fit):
    def batched():
        return gym.vector.SyncVectorEnv([tasks.Three] * 2)

    run = fit(env=batched, num_envs=2, num_frames=1, backend="torch")
    record(run["dir"], "three.npz", env=batched, eval_episodes=3)
    assert np.load("three.npz")["observations"].ravel().tolist() == [0, 1, 2, 3] * 3


def test_a_recording_that_fails_leaves_no_dataset(fit):
    class Breaks(tasks.Three):
        def step(self, action):
            raise RuntimeError("broken")

    run = fit(env=tasks.Three, num_frames=1, backend="torch")
    with pytest.raises(UserError, match="broken"):
        record(run["dir"], "out/data", env=Breaks)
    assert not list(Path("out").iterdir())


@pytest.mark.parametrize(
    "arrays",
    [
        {"observations": [[0], [1], [2], [10], [11], [12], [13]], **STEPS, **ENDS},
        {"observations": BEFORE, "next_observations": AFTER, **STEPS, **ENDS},
        {
            "obs": BEFORE[:, 0].astype(float),
            "next_obs": AFTER[:, 0],
            "acts": np.float32(STEPS["actions"])[:, None],
            "rews": STEPS["rewards"],
            "terminal": np.float32(ENDS["terminations"]),
        },
    ],
    ids=["as Minari", "with successors", "other names and types"],
)
def test_the_usual_layouts_of_arrays_give_one_dataset(arrays):
    dataset = read(**arrays)
    assert dataset.observations["vector"].ravel().tolist() == [0, 1, 2, 10, 11, 12, 13]
    assert dataset.actions[dataset.steps, 0].tolist() == STEPS["actions"]
    assert dataset.rewards[dataset.steps].tolist() == STEPS["rewards"]
    assert (dataset.lengths.tolist(), dataset.terminated.tolist()) == ([2, 3], [True, False])
    assert dataset.has_finals


def test_arrays_may_lack_final_observations_or_actions_or_steps():
    cut = read(observations=BEFORE, episode_starts=[1, 0, 1, 0, 0], **STEPS)
    assert cut.observations["vector"][cut.steps].tolist() == BEFORE.tolist()
    assert cut.lengths.tolist() == [2, 3] and not cut.has_finals
    watched = read(observations=BEFORE, **ENDS)
    assert watched.lengths.tolist() == [1, 2] and watched.actions is None and watched.has_finals
    assert read(observations=BEFORE).finals.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"observations": np.zeros((5, 2))}, r"(?s)not fit.*\(5, 2\).*Box\(-99.*Discrete\(3\)"),
        ({"actions": [0, 1, 3, 0, 1]}, "none of the choices"),
        ({"actions": [0, 1, 0.5, 0, 1]}, "none of the choices"),
        ({"actions": np.zeros((5, 2))}, "action's shape"),
        ({"observations": np.zeros((5, 3, 1))}, "episodes end to end"),
        ({"actions": [0, 1]}, r"one number of rows, and have \[2, 5\]"),
        ({"observations": np.zeros((6, 1))}, "needs 5 or 7 observations, not 6"),
        ({"observations": BEFORE + np.nan}, "not finite"),
        ({"rewards": [1, 2, np.inf, 4, 5]}, "finite number"),
        ({"terminations": [0, 2, 0, 0, 0]}, "true or false"),
        ({"action_masks": np.eye(3)[[0, 0, 2, 0, 1]]}, "illegal by its own mask"),
    ],
)
def test_bad_arrays_are_refused_with_the_cause(changes, message):
    layout = Layout(LINE.observation_space, LINE.action_space, offers_masks=True)
    with pytest.raises(UserError, match=message):
        read(layout, **{"observations": BEFORE, **STEPS, **ENDS} | changes)


def test_actions_are_clipped_unless_all_are_on_another_scale(capsys):
    layout, seen = Layout(LINE.observation_space, spaces.Box(10, 20, (1,))), np.zeros(99)
    assert read(layout, obs=seen, acts=np.arange(99)).actions[:99].max() == 20
    assert "are clipped" in capsys.readouterr().err
    with pytest.raises(UserError, match="from -1 to 1, are all out of bounds"):
        read(layout, obs=seen, acts=np.linspace(-1, 1, 99))


@pytest.fixture
def theirs():
    """A dataset that Minari has written by itself."""
    episode = EpisodeBuffer(
        observations=np.zeros((3, 3), np.float32),
        actions=np.zeros((2, 1), np.float32),
        rewards=[0, 1],
        terminations=[False, False],
        truncations=[False, True],
    )
    with pytest.warns(UserWarning):
        dataset = minari.create_dataset_from_buffers("their/swing-v0", [episode], "Pendulum-v1")
    return dataset.storage.data_path


def test_minaris_own_dataset_is_read_by_id_or_folder_if_it_fits(theirs):
    env = gym.make("Pendulum-v1")
    for name in ("their/swing-v0", theirs, str(theirs.parent)):
        assert load_dataset(name, Layout(env.observation_space, env.action_space)).lengths == [2]
    both = r"(?s)other bounds.*actions Box\(-2.0, 2.0.*environment has.*actions Box\(-1.0, 1.0"
    with pytest.raises(UserError, match=both):
        load_dataset(theirs, Layout(env.observation_space, spaces.Box(-1, 1, (1,))))
    with pytest.raises(UserError, match="minari download their/other-v0"):
        load_dataset("their/other-v0", LINE)


def test_reading_runs_no_code(theirs, monkeypatch):
    Path("trap.py").write_text("open('sprung', 'w')")
    monkeypatch.syspath_prepend(".")
    metadata = json.loads((theirs / "metadata.json").read_text())
    metadata["env_spec"] = json.dumps(
        json.loads(metadata["env_spec"]) | {"entry_point": "trap:Env"}
    )
    del metadata["action_space"]
    (theirs / "metadata.json").write_text(json.dumps(metadata))
    with pytest.raises(UserError, match="would import"):
        load_dataset(theirs, LINE)

    class Trap:
        def __reduce__(self):
            return open, ("sprung", "w")

    with pytest.raises(UserError, match="Python objects"):
        read(observations=np.array([Trap()]))
    Path("data.npz").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(UserError, match="not a zip file"):
        load_dataset("data.npz", LINE)
    assert not Path("sprung").exists()


def test_a_damaged_file_is_named(theirs):
    file = theirs / "main_data.hdf5"
    file.write_bytes(file.read_bytes()[:900])
    env = gym.make("Pendulum-v1")
    with pytest.raises(UserError, match="Cannot read the dataset their/swing-v0"):
        load_dataset("their/swing-v0", Layout(env.observation_space, env.action_space))


def test_a_dataset_beyond_the_memory_is_refused_before_it_is_read(clone, monkeypatch):
    monkeypatch.setattr(memory, "host_memory", lambda: 2**34)
    with zipfile.ZipFile("huge.npz", "w") as archive, archive.open("observations.npy", "w") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (2**30, 4)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(UserError, match=r"huge.npz.* would need 64.0 GiB"):
        clone({"path": "huge.npz"})
