"""The search, resignation, the pool of examples, and AlphaZero as a whole."""

import os
import zlib
from pathlib import Path

import numpy as np
import pettingzoo
import pyspiel
import pytest

from briskrl import Callback, Trainer, UserError, load_policy
from briskrl.algorithms.alphazero import AlphaZero
from briskrl.envs import vectorize
from briskrl.envs.games.env import GameAsEnv, GameOptions
from briskrl.envs.games.search import Search, SearchSettings
from briskrl.games.lineup import Lineup
from briskrl.games.resignation import Resignation
from briskrl.games.search_sampler import draw_moves
from briskrl.replay.examples import ExamplePool
from briskrl.spaces.layout import Encoding
from briskrl.storage.chunks import ChunkFolder
from tests.games import reference
from tests.games.tasks import Nim, ParallelLedger
from tests.helpers import Watch, have_same_weights

SEARCH = {"algorithm": "alphazero", "rollout_steps": 4, "hidden_size": 32}


def invented(vector, mask):
    """Stand for a network: a fixed random function of a position."""
    generator = np.random.default_rng(zlib.crc32(np.float32(vector).tobytes()))
    priors = generator.random(len(mask)) * mask
    return priors / priors.sum(), generator.uniform(-1, 1)


# In the last two, a player may move twice in a row.
@pytest.mark.parametrize("name", ["tic_tac_toe", "connect_four", "mancala", "dots_and_boxes"])
@pytest.mark.parametrize("noise_share", [0, 0.25])
def test_the_batched_search_equals_a_recursive_one(name, noise_share):
    game, generator = pyspiel.load_game(name), np.random.default_rng(0)
    env = GameAsEnv(game, GameOptions())
    (seats,) = Lineup.of(env.traits(), "auto", Encoding()).policies.values()
    states = [game.new_initial_state()]
    while len(states) < 14:
        after = states[-1].child(generator.choice(states[-1].legal_actions()))
        states.append(game.new_initial_state() if after.is_terminal() else after)
    noise = generator.gamma(1.0, size=(len(states), game.num_distinct_actions()))

    def of_leaves(fields):
        found = list(map(invented, fields["vector"], fields["mask"]))
        priors = np.reshape([each[0] for each in found], (-1, noise.shape[1]))
        return priors, np.array([each[1] for each in found])

    def of_state(state):
        seat = np.arange(2) == state.current_player()
        return invented([*state.observation_tensor(), *seat], np.array(state.legal_actions_mask()))

    settings = SearchSettings(60, 1.5, noise_share=noise_share)
    result = Search([env.game.rules()] * len(states), states, seats, settings, noise).run(of_leaves)
    for state, own, visits, value in zip(states, noise, *result, strict=True):
        expected, mean = reference.search(state, of_state, 60, 1.5, own, noise_share)
        assert visits.tolist() == [expected.get(move, 0) for move in range(len(visits))]
        assert value == pytest.approx(mean)


@pytest.mark.parametrize(
    ("temperature", "expected"), [(1, [0, 1, 3, 3]), (0.5, [0, 1, 9, 9]), (0, [0, 0, 1, 1])]
)
def test_moves_follow_the_visits_and_the_temperature(temperature, expected):
    uniforms, visits = np.arange(1000) / 1000, np.tile([0.0, 1, 3, 3], (1000, 1))
    counts = np.bincount(draw_moves(visits, np.full(1000, temperature), uniforms))
    assert counts / 1000 == pytest.approx(np.array(expected) / sum(expected), abs=2e-3)


def test_under_a_twentieth_of_resignations_are_wrong_in_games_not_seen_before():
    resignation, generator, verdicts = Resignation(), np.random.default_rng(0), []
    for _ in range(3000):  # a winner has often been behind, and a loser may not have seen it come
        lowest = np.array([-generator.beta(1, 2), -generator.beta(5, 1)])
        verdicts.append(resignation.record(lowest, lead=1))
        resignation.adapt()
    resigned = [each for each in verdicts if each is not None]
    assert verdicts[:40] == [None] * 40
    assert 0.02 < np.mean(resigned) < 0.05 and len(resigned) > 1000


@pytest.mark.parametrize("seed", range(5))
def test_the_pool_holds_the_newest_examples_also_after_loading(seed, tmp_path):
    generator, folder = np.random.default_rng(seed), ChunkFolder(tmp_path, 0)
    columns = {"number": ((), np.dtype("int64"))}
    pool = ExamplePool(columns, 50)
    for _ in range(30):
        pool.add({"number": pool.frames + np.arange(generator.integers(1, 70 if seed else 9))})
        chunks, state = pool.chunks(), pool.state_dict()
        if generator.random() < 0.5:
            for chunk in chunks:
                folder.write(chunk)
            pool = ExamplePool(columns, 50)
            pool.load(state, folder.read([chunk.name for chunk in chunks]))
        drawn = set(pool.draw(2000, generator)["number"].tolist())
        assert drawn == set(range(max(0, pool.frames - 50), pool.frames))


def test_without_a_chunk_the_pool_keeps_its_other_examples(tmp_path):
    folder, columns = ChunkFolder(tmp_path, 0), {"number": ((), np.dtype("int64"))}
    pool, again = ExamplePool(columns, 160), ExamplePool(columns, 160)
    pool.add({"number": np.arange(100)})
    for chunk in (chunks := pool.chunks()):
        folder.write(chunk)
    del chunks[3]
    again.load(pool.state_dict(), folder.read([each.name for each in chunks]), has_gaps=True)
    again.add({"number": np.arange(100, 110)})
    drawn = again.draw(5000, np.random.default_rng(0))["number"]
    assert set(drawn.tolist()) == {*range(30), *range(40, 110)}


@pytest.mark.slow
def test_it_solves_nim_resigns_lost_games_and_plays_with_or_without_search(fit):
    watch = Watch()
    summary = fit(
        env=Nim,
        **SEARCH,
        num_envs=32,
        num_frames=3200,
        learning_rate=5e-3,
        search={"simulations": 5, "temperature_moves": 1},
        replay_buffer={"start": 100, "size": 1000, "updates_per_frame": 0.1},
        log_interval=640,
        callbacks=[watch],
    )
    assert summary["search/resigned"] > 0.5 and summary["search/resign_threshold"] <= 0
    assert {each.return_ for each in watch.episodes} == {1, -1}
    late = [each for each in watch.episodes[-100:] if each.agent == "first"]
    assert np.mean([each.return_ for each in late]) > 0.5

    policy, game = load_policy(summary["dir"]), Nim(7)
    game.reset()
    assert policy.predict(game.observe("first"), agent="first")[0] == 0
    assert policy.value(game.observe("first"), agent="first") > 0.5
    game = Nim(8)  # which it has never seen
    game.reset()
    assert (policy.search(game, 200), game.pile) == (1, 8)


def test_a_value_target_is_the_movers_outcome(fit):
    class Targets(Callback):
        def on_end(self, run):
            pool = run.learner.replay_buffer
            examples = pool.read(np.arange(pool.size))
            piles, seats = examples["index"][:, 0], examples["vector"].argmax(axis=1)
            lasts = np.append(np.flatnonzero(piles == 7)[1:], len(piles)) - 1
            winners = seats[lasts[np.searchsorted(lasts, np.arange(len(piles)))]]
            assert examples["returns"].tolist() == np.where(seats == winners, 1, -1).tolist()
            assert np.allclose(examples["visits"].sum(axis=1), 1) and pool.size > 150
            assert not examples["visits"][~examples["mask"]].any()

    search = {"simulations": 3, "resign": False}
    fit(env=Nim, **SEARCH, num_frames=200, search=search, callbacks=[Targets()])


def test_a_subclass_changes_the_loss(fit):
    class Doubled(AlphaZero):
        def loss(self, agent, batch, settings):
            loss, statistics = super().loss(agent, batch, settings)
            return 2 * loss, statistics

    class Own(Trainer):
        @classmethod
        def build_learner(cls):
            return super().build_learner(learner_class=Doubled)

    settings = {"env": Nim, "num_frames": 64, "learning_rate": 0, **SEARCH}
    settings |= {"search": {"simulations": 2}, "replay_buffer": {"start": 0}}
    norms = [fit(trainer, **settings)["loss/grad_norm"] for trainer in (Trainer, Own)]
    assert norms[1] == pytest.approx(2 * norms[0], rel=1e-3)


def test_a_network_that_cannot_go_to_the_workers_gets_all_their_leaves(fit):
    settings = {"env": "openspiel:tic_tac_toe", "backend": "torch", "num_frames": 64, **SEARCH}
    settings |= {"search": {"simulations": 8}, "replay_buffer": {"start": 8}}
    assert have_same_weights(fit(**settings)["dir"], fit(**settings, num_workers=2)["dir"])


@pytest.mark.slow
def test_this_process_searches_its_share_beside_a_worker(fit, backend, monkeypatch, capsys):
    monkeypatch.setattr(vectorize, "_workers_that_pay", lambda *_: 1)
    monkeypatch.setattr(vectorize, "usable_cores", lambda: 2)
    settings = {"env": "openspiel:tic_tac_toe", "backend": backend, "num_frames": 64, **SEARCH}
    settings |= {"search": {"simulations": 8}, "replay_buffer": {"start": 8}}
    assert have_same_weights(fit(**settings)["dir"], fit(**settings, num_workers="auto")["dir"])
    assert "in this process and 1 worker" in capsys.readouterr().err


def test_a_restarted_worker_searches_on(fit, backend, capsys):
    class Fragile(Nim):
        def reset(self, *arguments, **keywords):
            if Path("doomed").exists():
                Path("doomed").unlink()
                os._exit(1)
            return super().reset(*arguments, **keywords)

    class Doom(Callback):
        def on_update(self, run):
            if run.frames == 32:
                Path("doomed").touch()

    settings = {"search": {"simulations": 2, "resign": False}, "num_frames": 160, **SEARCH}
    settings |= {"num_workers": 1, "worker_restarts": 1, "backend": backend}
    assert fit(env=Fragile, callbacks=[Doom()], **settings)["frames"] == 160
    assert "Restarting that worker" in capsys.readouterr().err


def test_pettingzoos_own_boards_can_be_searched(fit):
    name = "classic/tictactoe-v3"
    summary = fit(env=f"pettingzoo:{name}", **SEARCH, num_frames=1, search={"simulations": 2})
    game = pettingzoo.make("aec", name)
    game.reset()
    for move in (0, 3, 1):
        game.step(move)
    assert load_policy(summary["dir"]).search(game, 150) == 2  # or else it loses at once


class Uncopyable(Nim):
    def clone(self):
        return self


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("openspiel:kuhn_poker", "hides information"),
        ("openspiel:pig", "chance moves"),
        (ParallelLedger, "3 players"),
        (Uncopyable, "changes the original"),
        ("CartPole-v1", "needs a game"),
    ],
)
def test_a_game_that_cannot_be_searched_is_refused(fit, env, message):
    with pytest.raises(UserError, match=message):
        fit(env=env, **SEARCH)
