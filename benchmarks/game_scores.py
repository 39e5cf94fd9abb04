"""Learn the game presets, for other code to judge: `python -m benchmarks.game_scores FOLDER`.

Runs that have finished are not made again. Each takes one core. Further `key=value` arguments go to
every run.

The settings were tuned on seeds from 10.
"""

import argparse
import contextlib
import importlib
import io
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pettingzoo
import pyspiel
import yaml
from open_spiel.python.algorithms.exploitability import exploitability

from benchmarks.one_core import ONE_CORE
from briskrl import load_policy, train
from briskrl.cores import usable_cores


def losses_to_random(policy, games: int = 2000) -> dict[str, float]:
    """The share of PettingZoo's tic-tac-toe games that the greedy policy loses, by its seat."""
    env, generator = pettingzoo.make("aec", "classic/tictactoe-v3"), np.random.default_rng(0)
    losses = dict.fromkeys(env.possible_agents, 0)
    for ours in losses:
        for game in range(games):
            env.reset(seed=game)
            for agent in env.agent_iter():
                observation, reward, terminated, _, _ = env.last()
                if terminated:
                    losses[ours] += agent == ours and reward < 0
                    env.step(None)
                elif agent == ours:
                    env.step(policy.predict(observation, agent=agent)[0])
                else:
                    env.step(generator.choice(np.flatnonzero(observation["action_mask"])))
    return {f"lost as {agent}": count / games for agent, count in losses.items()}


def lines_lost(policy) -> dict[str, float]:
    """Try every line of play against it in OpenSpiel's tic-tac-toe, from both seats."""

    def lost(state, ours: int, choose) -> int:
        if state.is_terminal():
            return state.returns()[ours] < 0
        moves = [choose(state)] if state.current_player() == ours else state.legal_actions()
        return sum(lost(state.child(move), ours, choose) for move in moves)

    def likeliest(state) -> int:
        chances = policy.action_probabilities(state)
        return max(chances, key=chances.get)

    start = pyspiel.load_game("tic_tac_toe").new_initial_state()
    ways = {"lines lost with search": policy.search, "without": likeliest}
    return {name: sum(lost(start, seat, way) for seat in (0, 1)) for name, way in ways.items()}


def exploitable(name: str):
    return lambda policy: {"exploitability": exploitability(pyspiel.load_game(name), policy)}


def spread_return(policy, games: int = 300) -> dict[str, float]:
    """The greedy policy's mean return per agent, in mpe2's own loop."""
    importlib.import_module("mpe2")
    env, total = pettingzoo.make("parallel", "mpe/simple_spread-v4"), 0.0
    for game in range(games):
        observations, _ = env.reset(seed=game)
        while env.agents:
            actions = {
                each: policy.predict(observations[each], agent=each)[0] for each in env.agents
            }
            observations, rewards, *_ = env.step(actions)
            total += np.mean(list(rewards.values()))
    return {"return per agent": total / games}


def against_mcts(policy, games: int = 200) -> dict[str, float]:
    """With 100 simulations against OpenSpiel's bot with 1,000, each a random playout.

    The bot also solves what it can. It has a new seed in each game, and the seats alternate.
    """
    game = pyspiel.load_game("connect_four", {"egocentric_obs_tensor": True})
    results, lines = [], set()
    for number in range(games):
        evaluator = pyspiel.RandomRolloutEvaluator(1, number)
        bot = pyspiel.MCTSBot(game, evaluator, 2.0, 1000, 1000, True, number, False)
        state, ours = game.new_initial_state(), number % 2
        while not state.is_terminal():
            is_ours = state.current_player() == ours
            state.apply_action(policy.search(state, 100) if is_ours else bot.step(state))
        results.append(state.returns()[ours])
        lines.add(tuple(state.history()))
    shares = {
        name: results.count(x) / games for name, x in (("won", 1), ("drawn", 0), ("lost", -1))
    }
    return shares | {"distinct games": len(lines)}


PRESETS = {  # the judge, and the number of seeds
    "tic_tac_toe": (losses_to_random, 3),
    "tic_tac_toe_alphazero": (lines_lost, 3),
    "kuhn_poker": (exploitable("kuhn_poker"), 3),
    "leduc_poker": (exploitable("leduc_poker"), 3),
    "simple_spread": (spread_return, 3),
    "connect_four": (against_mcts, 1),
}


def learn_and_judge(folder: Path, name: str, seed: int, settings: dict) -> str:
    log_dir = folder / name / str(seed)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        summary = train(experiment=name, **ONE_CORE | settings, seed=seed, log_dir=log_dir)
    figures = PRESETS[name][0](load_policy(log_dir / "checkpoint.pt"))
    cells = name, seed, f"{summary['frames']:,}", f"{summary['time/seconds']:.0f}"
    results = ", ".join(f"{key} {value:.4g}" for key, value in figures.items())
    return f"| {' | '.join(map(str, cells))} | {results} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--presets", nargs="*", choices=PRESETS, default=list(PRESETS))
    parser.add_argument("--seeds", nargs="*", type=int, help="in place of 1, 2 and 3")
    parser.add_argument("--jobs", type=int, default=usable_cores())
    options = parser.parse_args()
    pairs = (each.split("=", 1) for each in options.settings)
    settings = {key: yaml.safe_load(value) for key, value in pairs}
    print("| preset | seed | frames | seconds | result |\n|---|--:|--:|--:|---|")
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        jobs = [
            pool.submit(learn_and_judge, options.folder, name, seed, settings)
            for name in options.presets
            for seed in options.seeds or range(1, PRESETS[name][1] + 1)
        ]
        for job in jobs:
            print(job.result(), flush=True)


if __name__ == "__main__":
    main()
