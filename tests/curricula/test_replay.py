import json

import numpy as np
import pytest

from briskrl import UserError
from briskrl.curricula.replay import FailureBuffer, LevelReplay, replay_probability
from briskrl.episodes import Episode
from tests import tasks
from tests.helpers import Watch, rows


def episode(seed, success=False, replayed=False, score=0.0):
    return Episode(seed, 0, 1, success, {}, replayed=replayed, score=score)


@pytest.mark.parametrize(
    ("fresh", "replayed", "expected"),
    [(0.75, 0, 0), (0.5, 0, 0), (1, 0, 0.25), (0.9, 0.3, 0.25), (0.95, 0.9, 0.5), (0.76, 0.9, 0.2)],
)
def test_the_probability_of_a_replay(fresh, replayed, expected):
    assert replay_probability(fresh, replayed, 0.75) == pytest.approx(expected)


def test_a_solved_replay_leaves_a_failed_one_stays_and_the_oldest_makes_room():
    buffer = FailureBuffer(size=3, target=0.5)
    buffer.update([episode(9, success=True)])
    assert buffer.probability == 0
    buffer.update(episode(seed) for seed in range(4))
    buffer.update([episode(1, replayed=True), episode(2, success=True, replayed=True)])
    assert buffer.entries() == [(1, 0), (3, 0)]


@pytest.mark.slow
def test_a_replay_is_that_very_episode_and_is_reported_apart(fit, num_workers):
    watch = Watch()
    settings = {"failure_buffer": {"size": 50}, "num_frames": 8192, "num_workers": num_workers}
    run = fit(env=tasks.Lottery, callbacks=[watch], log_interval=8192, **settings)
    originals = {each.seed: each for each in watch.episodes if not each.replayed}
    replays = [each for each in watch.episodes if each.replayed]
    assert len(replays) > 300
    assert all(each.info["trace"] == originals[each.seed].info["trace"] for each in replays)
    assert not any(originals[each.seed].success for each in replays)
    assert run["train/return"] == pytest.approx(
        np.mean([each.return_ for each in originals.values()])
    )
    assert (run["replay/return"], run["failure_buffer/size"]) == (0, 50)


@pytest.mark.slow
@pytest.mark.parametrize(("solved", "target"), [(0, 0.75), (0.2, 0.7), (0, 0.6)])
def test_the_target_rate_is_held(fit, solved, target):
    watch = Watch()
    settings = {"failure_buffer": {"size": 1000, "target": target}, "num_frames": 16_384}
    fit(
        env=tasks.Lottery, env_kwargs={"solved": solved}, ppo_epoch=1, callbacks=[watch], **settings
    )
    assert np.mean([each.success for each in watch.episodes[2000:]]) == pytest.approx(
        target, abs=0.02
    )


def test_nothing_is_replayed_while_success_is_below_the_target(fit):
    run = fit(
        env=tasks.Lottery, env_kwargs={"hard": 0.5}, failure_buffer={"size": 9}, log_interval=128
    )
    assert not any("replay/return" in row for row in rows(run["dir"]))


def test_the_buffer_is_dumped_and_loads_into_another_run(fit, tmp_path):
    first = fit(env=tasks.Lottery, failure_buffer={"size": 99})["dir"]
    text = (first / "failure_buffer.jsonl").read_text()
    seeds = {json.loads(line)["seed"] for line in text.splitlines()}
    assert len(seeds) > 10
    (tmp_path / "edited.jsonl").write_text(text + "\n", "utf-16", newline="\r\n")
    for path in (first, tmp_path / "edited.jsonl"):
        watch = Watch()
        fit(
            env=tasks.Lottery,
            seed=1,
            failure_buffer={"size": 99, "load_path": path},
            callbacks=[watch],
        )
        assert seeds & {each.seed for each in watch.episodes if each.replayed}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("12", "line 1: expected"),
        ('{"seed": -1}', "line 1: expected"),
        ('{"seed": 1, "task": {"env": "os:getcwd"}}', "imports code"),
    ],
)
def test_a_bad_file_is_explained(fit, tmp_path, line, message):
    (tmp_path / "a.jsonl").write_text(line)
    with pytest.raises(UserError, match=message):
        fit(env=tasks.Lottery, failure_buffer={"size": 9, "load_path": "a.jsonl"})


@pytest.mark.parametrize("settings", [{"seed_episodes": False}, {"vec_env": "dummy"}])
def test_it_is_refused_where_episodes_are_not_seeded(fit, settings):
    with pytest.raises(UserError, match="not seeded one by one"):
        fit(env=tasks.Lottery, failure_buffer={"size": 9}, **settings)


def test_plr_mixes_rank_and_staleness_as_the_paper_does():
    buffer = LevelReplay(size=3, share=0.5, temperature=0.5, staleness=0.25)
    buffer.update(episode(seed, score=score) for seed, score in enumerate([2, 0.5, 3, 1]))
    assert buffer.entries() == [(2, 0), (0, 0), (3, 0)]
    # By rank, 1 : 1/4 : 1/9. They were last played 1, 3 and 0 episodes ago.
    expected = 0.75 * np.array([36, 9, 4]) / 49 + 0.25 * np.array([1, 3, 0]) / 4
    assert buffer.distribution() == pytest.approx(expected)


def test_plr_scores_an_episode_by_its_mean_absolute_advantage_across_rollouts(fit):
    class Advantages(Watch):
        seen = ()

        def on_update(self, run):
            self.seen = (*self.seen, *run.rollouts.advantages[:, 0].abs().tolist())

    watch = Advantages()
    settings = {
        "failure_buffer": {"size": 9, "priority": "plr"},
        "num_envs": 1,
        "rollout_steps": 16,
    }
    fit(callbacks=[watch], **settings)
    pieces = np.split(watch.seen, np.cumsum([each.length for each in watch.episodes]))[:-1]
    assert [each.score for each in watch.episodes] == pytest.approx(
        [each.mean() for each in pieces]
    )
    assert any(each.replayed for each in watch.episodes)
