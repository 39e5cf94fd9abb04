"""Where each environment was at the end of its last unroll that the learner has taken."""

from typing import Any

import numpy as np
import torch

from briskrl.sampling.asynchronous.messages import Place, Unroll
from briskrl.sampling.episodes import ActionHistory, EpisodeSpec
from briskrl.spaces.observations import Fields


class Ledger:
    """Starts from the lockstep sampler's state and gives one back, so either can resume a run."""

    def __init__(self, state: dict[str, Any], observations: Fields, gamma: float) -> None:
        lengths, recent = (state["clock"] - state["began"]).tolist(), state["actions"]
        facts = state["playing"], state["next"], state["dealer"]["dealt"], lengths, state["returns"]
        self.places = [
            Place(EpisodeSpec(**playing), EpisodeSpec(**following), *rest)
            for playing, following, *rest in zip(*facts, strict=True)
        ]
        self.clocks = np.full(len(lengths), state["clock"])
        self.starts, self.states = state["starts"].copy(), state["states"].cpu().numpy().copy()
        self._carried, self._gamma = state["carried"].cpu().numpy().copy(), gamma
        self._observations = {name: field.copy() for name, field in observations.items()}
        self._actions: list[list[np.ndarray]] = [
            [recent[-length:, env]] if length and recent is not None else []
            for env, length in enumerate(lengths)
        ]

    def enter(self, unroll: Unroll, first: int, stop: int) -> np.ndarray:
        """Take some of an unroll's columns. Return their discounted rewards from before it."""
        arrays, columns = unroll.arrays, slice(first, stop)
        envs, steps = (
            slice(unroll.first_env + first, unroll.first_env + stop),
            len(arrays["rewards"]),
        )
        self.places[envs], self.states[envs] = unroll.places[columns], unroll.states[1, columns]
        self.starts[envs] = arrays["starts"][-1, columns]
        self.clocks[envs] += steps
        for name, field in self._observations.items():
            field[envs] = arrays[name][-1, columns]
        for column in range(first, stop):
            length, kept = unroll.places[column].length, self._actions[unroll.first_env + column]
            if not steps < length <= ActionHistory.LONGEST:
                kept.clear()
            kept.append(arrays["actions"][max(0, steps - length) :, column])

        ages = np.arange(steps - 1, -1, -1)[:, None]
        lengths = np.array([place.length for place in unroll.places[columns]])
        before = self._carried[envs].copy()
        own = (self._gamma**ages * arrays["rewards"][:, columns]).sum(axis=0, where=ages < lengths)
        self._carried[envs] = own + (lengths > steps) * self._gamma**steps * before
        return before

    def update(self, state: dict[str, Any]) -> dict[str, Any]:
        lengths = np.array([place.length for place in self.places])
        longest, clock = lengths[lengths <= ActionHistory.LONGEST].max(initial=0), self.clocks.max()
        widths = [kept[0].shape[1] for kept in self._actions if kept]
        actions = np.zeros((longest, len(lengths), max(widths, default=0)), np.float32)
        for env, kept in enumerate(self._actions):
            if kept:
                kept[:] = [np.concatenate(kept)]
                actions[longest - min(longest, len(kept[0])) :, env] = kept[0][:longest]
        return state | {
            "dealer": state["dealer"] | {"dealt": [place.dealt for place in self.places]},
            "clock": int(clock),
            "began": clock - lengths,
            "returns": np.array([place.return_ for place in self.places]),
            "playing": [place.playing._asdict() for place in self.places],
            "next": [place.next._asdict() for place in self.places],
            "actions": actions if longest else None,
            "observations": state["observations"] and self._observations,
            "starts": self.starts,
            "states": torch.from_numpy(self.states),
            "carried": torch.from_numpy(self._carried),
        }
