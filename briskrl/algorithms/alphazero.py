"""AlphaZero (Silver et al. 2018, Science 362): predict a search's visits, and the game's outcome.

The search is in briskrl/envs/games/search.py, and the games are played in briskrl/games/.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np
import torch
from torch import Tensor

from briskrl.agents import Agent
from briskrl.algorithm import EPISODE_KEYS, Algorithm
from briskrl.algorithms.replaying import warn_if_never_learning
from briskrl.backends.contract import BackendInfo
from briskrl.backends.engine import Engine, Step
from briskrl.backends.inference import fields_in
from briskrl.config import DEFAULT_MINIBATCH_SIZE, Config, Schedules
from briskrl.envs.games.search import BYTES_PER_MOVE, SearchSettings
from briskrl.episodes import SuccessCriterion
from briskrl.errors import UserError, require_finite_statistics
from briskrl.games.parts import GamePolicies
from briskrl.games.search_rollouts import SearchRollouts, priors_of
from briskrl.games.search_sampler import PlaySettings, SearchSampler
from briskrl.games.searchers import Searchers
from briskrl.imports import named_by
from briskrl.interfaces import Sampler
from briskrl.learner import Learner, split_owed, update_normalizer
from briskrl.memory import require_memory, require_minibatch_room
from briskrl.policies import Parts
from briskrl.replay.examples import Arrays, Columns, ExamplePool, bytes_per_example
from briskrl.replay.settings import ReplaySettings
from briskrl.sampling.scheduler import EpisodeScheduler
from briskrl.settings.options import AGENT, option
from briskrl.spaces.layout import Layout
from briskrl.state import State


# fmt: off
@dataclass
class SearchKeys:
    """The tree search."""

    section = "search"
    simulations: int = option(50, "MCTS simulations per move.", least=1, most=1_000_000, shapes=AGENT)
    exploration: float = option(1.5, "The PUCT exploration constant, for values between -1 and 1.", above=0, shapes=AGENT)
    noise_share: float = option(0.25, "The weight of Dirichlet noise in the root's prior, during training.", least=0, most=1)
    noise_alpha: float = option(1.0, "The Dirichlet noise's alpha. A usual value is about 10 divided by the number of legal moves.", above=0, needs=lambda run: run.search_noise_share)
    temperature: float = option(1.0, "Moves are sampled in proportion to their visit counts to the power of 1/temperature.", least=0, needs=lambda run: run.search_temperature_moves)
    temperature_moves: int = option(30, "How many opening moves of a game are sampled. After them, the most visited move is played.", least=0)
    bootstrap: float = option(0.0, "The weight of the search's value in the value target. The rest is the game's outcome.", least=0, most=1)
    resign: bool = option(True, "Resign hopeless games. 10% of games are played to the end, to set a threshold at which under 5% of resignations are wrong.")
# fmt: on


@dataclass
class AlphaZeroSettings:
    """The settings of the loss, and of when to learn.

    Attributes:
        bootstrap: the share of a value's target that is the search's value, and not the outcome.
    """

    value_loss_coef: float
    bootstrap: float
    minibatch_size: int
    start: int
    updates_per_frame: float


def alphazero_loss(
    agent: Agent, batch: Mapping[str, Tensor], settings: AlphaZeroSettings
) -> tuple[Tensor, dict[str, Tensor]]:
    """Cross-entropy against the search's visits, and the value's squared error."""
    count, device = len(batch["returns"]), batch["returns"].device
    state, starts = torch.zeros(count, 0, device=device), torch.zeros(count, device=device).bool()
    policy, values, _ = agent(fields_in(agent, batch), state, starts)
    policy_loss = -(batch["visits"] * priors_of(policy)).sum(dim=1).mean()
    value_loss = (values - batch["returns"]).square().mean()
    loss = policy_loss + settings.value_loss_coef * value_loss + agent.auxiliary_loss()
    return loss, {"policy": policy_loss, "value": value_loss, "entropy": policy.entropy().mean()}


def returns_to_movers(rewards: np.ndarray, signs: np.ndarray) -> np.ndarray:
    """Return what each move's player earns from there on, given the first seat's rewards."""
    return np.asarray(signs * rewards[::-1].cumsum()[::-1])


def example_columns(layout: Layout) -> Columns:
    floats = np.dtype("float32")
    targets = {"visits": ((layout.actions.logits,), floats), "returns": ((), floats)}
    return {**layout.observations.fields, **targets}


def _as_dict(form: object, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return dict(tensors)


class AlphaZero(Learner):
    """Adds each game that ends to the pool, and takes the gradient steps that are then due."""

    checkpoint_key = "alphazero"
    averages_over_ranks = sets_mode = True
    rollouts: SearchRollouts
    engine: Engine
    replay_buffer: ExamplePool

    def __init__(self, parts: Parts, pool: ExamplePool, settings: AlphaZeroSettings) -> None:
        super().__init__(parts.agent, parts.optimizer, parts.rollouts)
        self.replay_buffer, self.settings = pool, settings
        self.engine, self._group, self._generator = parts.engine, parts.group, parts.generator
        self._unfinished: list[Arrays] = [{} for _ in range(parts.rollouts.num_envs)]  # by game
        self.frames = self.updates = 0
        self._owed = 0.0

    def loss(
        self, agent: Agent, batch: Mapping[str, Tensor], settings: AlphaZeroSettings
    ) -> tuple[Tensor, dict[str, Tensor]]:
        return alphazero_loss(agent, batch, settings)

    def update(self, rollouts: SearchRollouts) -> dict[str, float]:  # type: ignore[override]
        settings, pool, step = self.settings, self.replay_buffer, self._step
        self._add_finished_games(rollouts)
        self.frames += rollouts.frames * self._group.size
        if self.frames > settings.start and not self._group.any(not pool.size):
            self._owed += rollouts.frames * settings.updates_per_frame
        due, self._owed = split_owed(self._owed)
        for _ in range(due):
            self.updates += 1
            step.backward(((), pool.draw(settings.minibatch_size, self._generator)), settings)
            self._group.all_reduce(step.gradient)
            step.apply()

        statistics = require_finite_statistics(step.pop_statistics())
        update_normalizer(self.agent, rollouts, self._group)
        return statistics

    def _add_finished_games(self, rollouts: SearchRollouts) -> None:
        tensors = {**rollouts.observations, "rewards": rollouts.rewards}
        arrays = {name: each.cpu().numpy() for name, each in tensors.items()} | {
            "visits": rollouts.visits,
            "signs": rollouts.signs,
            "values": rollouts.search_values,
        }
        starts, terminated = rollouts.starts.cpu().numpy(), rollouts.terminated.cpu().numpy()
        for game in range(rollouts.num_envs):
            first, ends = 0, np.flatnonzero(starts[1:, game]) + 1
            for end in sorted({*ends.tolist(), rollouts.steps}):
                earlier = {} if starts[first, game] else self._unfinished[game]
                moves = {
                    name: np.concatenate([earlier.get(name, x[:0, game]), x[first:end, game]])
                    for name, x in arrays.items()
                }
                self._unfinished[game] = {} if starts[end, game] else moves
                first = end
                if starts[end, game] and not rollouts.void[end - 1, game]:
                    self._add_game(moves, terminated[end - 1, game])

    def _add_game(self, moves: Arrays, terminated: bool) -> None:
        rewards, signs, values = moves["rewards"], moves["signs"], moves["values"]
        if not terminated:  # a time limit: the last search says how it would have gone on
            rewards[-1] = signs[-1] * values[-1]
        share = self.settings.bootstrap
        returns = (1 - share) * returns_to_movers(rewards, signs) + share * values
        self.replay_buffer.add(moves | {"returns": returns})

    def present_metrics(self) -> dict[str, float]:
        pool = self.replay_buffer
        return {"replay_buffer/size": pool.size, "replay_buffer/updates": self.updates}

    # The backend

    @cached_property
    def _step(self) -> Step:
        example = self.replay_buffer.read(np.zeros(self.settings.minibatch_size, np.int64))
        for name, field in self.agent.layout.example().items():
            example[name][:] = field
        assert self.actor is not None  # if it cannot be recorded, nothing is
        return self.engine.gradient_step(self.loss, _as_dict, ((), example), self.settings)

    @property
    def backend_info(self) -> BackendInfo:
        assert self._step is not None  # building the step records it
        return self.engine.info()

    def state_dict(self) -> State:
        return {
            "generator": self._generator.bit_generator.state,
            "unfinished": self._unfinished,
            "frames": self.frames,
            "updates": self.updates,
            "owed": self._owed,
        }

    def load_state_dict(self, state: State) -> None:
        self._generator.bit_generator.state = state["generator"]
        self._unfinished = state["unfinished"]
        self.frames, self.updates, self._owed = state["frames"], state["updates"], state["owed"]


class AlphaZeroAlgorithm(Algorithm):
    Settings, learner_class, rollouts_class = SearchKeys, AlphaZero, SearchRollouts
    shared_keys = EPISODE_KEYS | {"shared_layers", "critic_hidden_size", "critic_learning_rate"}
    shared_keys |= {f"replay_buffer.{key}" for key in ("size", "start", "updates_per_frame")}
    shared_keys |= {"value_loss_coef"}
    longest_log_interval, longest_eval_interval = 2000, 10_000

    def check(self, config: Config) -> None:
        if self.read(Schedules).learning_rate == "adaptive":
            raise UserError("AlphaZero measures no KL divergence for an adaptive rate to follow.")

    def search(self) -> SearchSettings:
        return SearchSettings(self.settings.simulations, self.settings.exploration)

    def learner(self, parts: Parts) -> Learner:
        agent, replay = parts.agent, self.read(ReplaySettings)
        if not isinstance(parts.rollouts, SearchRollouts):
            raise UserError(
                "For algorithm=alphazero, build_rollouts must return its usual storage."
            )
        if agent.state_size or agent.layout.observations.previous_action:
            raise UserError("A search values positions alone, so its agent can have no memory.")
        columns = example_columns(agent.layout)
        size = replay.size * bytes_per_example(columns)
        require_memory(size, "The replay buffer", "replay_buffer.size")
        warn_if_never_learning(replay, self.config)
        settings = AlphaZeroSettings(
            value_loss_coef=self.config.value_loss_coef,
            bootstrap=self.settings.bootstrap,
            minibatch_size=self.config.minibatch_size or DEFAULT_MINIBATCH_SIZE,
            start=replay.start,
            updates_per_frame=replay.updates_per_frame,
        )
        require_minibatch_room(settings.minibatch_size, agent, parts.rollouts.device)
        return self.learner_class(parts, ExamplePool(columns, replay.size), settings)

    def sampler(self, parts: Parts, scheduler: EpisodeScheduler) -> Sampler:
        game, rollouts = cast(GamePolicies, parts.policies), cast(SearchRollouts, parts.rollouts)
        envs, lineup, own = game.envs, game.lineup, self.settings
        (seats,) = lineup.policies.values()
        moves = envs.num_envs * (own.simulations + 1) * seats.layout.actions.logits
        require_memory(moves * BYTES_PER_MOVE, "The search", "num_envs or search.simulations")
        search = self.search()._replace(
            largest_return=lineup.traits.largest_return, noise_share=own.noise_share
        )
        searchers = Searchers(envs, parts.agent, seats, search, parts.options)
        play = PlaySettings(**named_by(PlaySettings, vars(own)))
        criterion = SuccessCriterion(self.config.success_return)
        return SearchSampler(envs, lineup, rollouts, scheduler, criterion, searchers, play)

    def trial(self, num_envs: int, affordable_frames: int) -> tuple[dict[str, object], int]:
        return {"replay_buffer_start": 0, "minibatch_size": self.config.minibatch_size}, 0
