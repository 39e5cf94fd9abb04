"""What the adapters of vector environments share."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from briskrl.envs.adapters.batch_scores import BatchScores
from briskrl.envs.contract import Buffers, Ending, Envs, Indices, OwnState, blaming
from briskrl.envs.identity import identify, single_envs, vector_layers
from briskrl.envs.statistics import statistics_of
from briskrl.envs.wrapping import layers
from briskrl.episodes import Score
from briskrl.errors import warn
from briskrl.seeding import derive_seed
from briskrl.spaces.layout import Encoding, Layout
from briskrl.spaces.observations import MASK_KEY
from briskrl.spaces.resolution import Resolution
from briskrl.spaces.tree import Space
from briskrl.state import Stateful

EVERY_ROW = slice(None)
# Wrappers, each with an attribute by which it can be recognised from another process.
_WRAPPERS = {
    "NormalizeObservation": "obs_rms",
    "NormalizeReward": "return_rms",
    "EpisodicLifeEnv": "was_real_done",
}


class BatchedEnvs(Envs):
    """A source that resets by itself, so that only `reset` can seed it."""

    def __init__(self, env: Any, encoding: Encoding, seed: int) -> None:
        self.env, self.num_envs = env, int(env.num_envs)
        self.description, self.identity = type(vector_layers(env)[0]).__name__, identify(env)
        self.blaming = partial(blaming, range(self.num_envs))
        self._scores = BatchScores(env, self._monitors_game)
        with self.blaming("in reset"):
            offers_masks = self._probe(derive_seed(seed, "probe"))
        self.layout = self._lay_out(encoding, offers_masks)
        self.layout.refuse_sets(f"Unlike single environments, a {self.description}")
        self.buffers = Buffers.allocate(self.layout, self.num_envs)
        if self.layout.masked:
            self.buffers.final["mask"][:] = True
        self._resolution = Resolution(self.layout.observations)

    def _lay_out(self, encoding: Encoding, offers_masks: bool) -> Layout:
        return Layout(*self._spaces(), encoding, offers_masks)

    @abstractmethod
    def _probe(self, seed: int) -> bool:
        """Reset, and tell whether masks come by info or by a method."""

    @abstractmethod
    def _spaces(self) -> tuple[Space, Space]: ...

    @abstractmethod
    def _reset(self, seed: int | None) -> None: ...

    @abstractmethod
    def _step(self, actions: Any) -> list[Ending]: ...

    @abstractmethod
    def _monitors_game(self, index: int) -> bool:
        """Tell whether that environment, in another process, has a monitor that has seen steps."""

    def reset(self, indices: Indices = None) -> None:
        seed = int(self.buffers.seeds[0])
        with self.blaming("in reset"):
            self._reset(seed if seed >= 0 else None)
        self.buffers.forget_actions(EVERY_ROW)
        self._scores.restart()
        self._has_begun = True

    def _write(self, observations: object) -> None:
        self.layout.observations.write(self.buffers.observations, EVERY_ROW, observations)
        if not self._resolution.is_done:
            self._resolution.see(observations, (self.num_envs,))

    def _look_inside(self, has_attribute: Callable[[str], bool], is_monitored: bool) -> None:
        """Know the wrappers of the single environments by their attributes, wherever those run."""
        if has_attribute("state_dict"):
            self._unsaved += ("the environments' state_dict, which only single ones are asked for",)
        if single_envs(self.env):
            return
        found = [name for name, attribute in _WRAPPERS.items() if has_attribute(attribute)]
        normalizers = [name for name in found if name.startswith("Normalize")]
        self.identity = self.identity._replace(
            normalizers=(*self.identity.normalizers, *normalizers)
        )
        if normalizers:
            self._unsaved += (f"the statistics of {normalizers[0]}, in another process",)
        hiding = [name for name in found if name != "NormalizeObservation"]
        if hiding and not is_monitored:
            warn(
                f"the returns that are reported are those of {hiding[0]}, and not the game's, which"
                " is in another process. Put a Monitor or RecordEpisodeStatistics beneath it."
            )

    def _statistics(self) -> list[Stateful]:
        singles = (each for env in single_envs(self.env) for each in layers(env))
        return statistics_of([*vector_layers(self.env), *singles])

    def own_states(self) -> list[OwnState | None]:
        """The first environment's entry holds the statistics of every wrapper in this process."""
        states = super().own_states()
        if now := [each.state_dict() for each in self._statistics()]:
            states[0] = OwnState(now=now, at_reset=None, set={})
        return states

    def restore_own_states(self, states: list[OwnState | None]) -> None:
        saved = (states[0]["now"] if states[0] else None) or []
        for each, state in zip(self._statistics(), saved, strict=False):
            each.load_state_dict(state)

    def score_so_far(self, index: int) -> Score | None:
        return self._scores.so_far(index)

    def _write_final(self, index: int, observation: object, terminated: bool) -> None:
        write = partial(self.layout.observations.write, self.buffers.final)
        self.buffers.write_final(write, index, observation, terminated)
        if self.layout.mask_in_observation:
            self._write_final_mask(index, observation)

    def _write_final_mask(self, index: int, holder: Any) -> None:
        self.buffers.write_final_mask(index, lambda: self.layout.read_mask(holder[MASK_KEY]))

    def step(self, actions: np.ndarray) -> list[Ending]:
        if self.layout.encoding.observe_previous_action:
            self.buffers.note_actions(EVERY_ROW, actions)
        with self.blaming("in step"):
            endings = self._step(self.layout.actions.decode_batch(actions))
            endings = [self._scores.complete(ending) for ending in endings]
        if self.layout.masked and not self.layout.mask_in_observation:
            for ending in endings:
                self._write_final_mask(ending.env, ending.info)
        self.buffers.forget_actions([ending.env for ending in endings])
        return endings

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


def map_nested(value: object, function: Callable[..., object]) -> Any:
    if isinstance(value, Mapping):  # a TensorDict too
        return {key: map_nested(item, function) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map_nested(item, function) for item in value)
    return function(value)
