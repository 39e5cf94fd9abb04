"""Turn the episodes that an evaluation plays back into the environment's own values."""

from collections.abc import Mapping, Sequence

import numpy as np
from gymnasium import spaces

from briskrl.datasets.contract import Episodes, Nested
from briskrl.envs.contract import Ending, Envs
from briskrl.spaces.layout import Layout
from briskrl.spaces.observations import MASK_KEY
from briskrl.spaces.parts import Fields, Part
from briskrl.spaces.tree import Path, Space, assemble, leaves

Texts = Mapping[tuple[int, ...], str]  # by their tokens
_NOTHING = spaces.Discrete(1)


def recorded_space(layout: Layout) -> Space:
    """Return the observation space, in which a part that no agent can read is always 0."""
    layout.refuse_sets("mode=record")
    kept = {part.path for part in layout.observations.parts}
    if layout.mask_in_observation:
        kept.add((MASK_KEY,))

    def recorded(space: Space, path: Path) -> Space:
        if isinstance(space, spaces.Dict):
            return spaces.Dict([(key, recorded(x, (*path, key))) for key, x in space.items()])
        if isinstance(space, spaces.Tuple):
            return spaces.Tuple(recorded(x, (*path, n)) for n, x in enumerate(space.spaces))
        return space if path in kept else _NOTHING

    return recorded(layout.observation_space, ())


class Recorder:
    """An `EvaluationSampler`'s observer. It keeps each environment's first episode.

    Texts that differ only in their spaces have the same tokens, so with text one copy must play.
    """

    def __init__(self, envs: Envs, texts: Texts) -> None:
        self._envs, self._texts, self._space = envs, texts, recorded_space(envs.layout)
        self._parts = {part.path: part for part in envs.layout.observations.parts}

    def begin(self, seeds: Sequence[int]) -> None:
        self._seeds, self._terminated = seeds, dict[int, bool]()
        self._seen = [[self._row(self._envs.buffers.observations, n)] for n in range(len(seeds))]
        self._steps: list[list[tuple[np.ndarray, float]]] = [[] for _ in seeds]

    def _row(self, fields: Fields, env: int) -> Fields:
        row = {name: field[env].copy() for name, field in fields.items()}
        for part in self._envs.layout.observations.texts:
            row[part.name] = np.array(self._texts[tuple(row["text"][part.columns].tolist())])
        return row

    def step(self, actions: np.ndarray, endings: Sequence[Ending]) -> None:
        buffers, ended = self._envs.buffers, {each.env: each for each in endings}
        for env in range(len(self._seeds)):
            if env in self._terminated:
                continue
            ending = ended.get(env)
            if ending and ending.void:
                self._seen[env], self._steps[env] = [self._row(buffers.observations, env)], []
                continue
            if ending and not ending.game_goes_on:
                self._terminated[env] = ending.terminated
            fields = buffers.final if env in self._terminated else buffers.observations
            self._seen[env].append(self._row(fields, env))
            self._steps[env].append((actions[env], buffers.rewards.item(env)))

    def episodes(self) -> list[Episodes]:
        """Return those since `begin`. One that has not ended counts as truncated."""
        return list(map(self._episode, range(len(self._seeds))))

    def _episode(self, env: int) -> Episodes:
        seen, (actions, rewards) = self._seen[env], zip(*self._steps[env], strict=True)
        fields = {name: np.stack([row[name] for row in seen]) for name in seen[0]}
        values = (self._decode(fields, path, leaf, len(seen)) for path, leaf in leaves(self._space))
        return Episodes(
            assemble(self._space, values),
            self._envs.layout.actions.decode_batch(np.stack(actions)),
            np.array(rewards),
            lengths=np.array([len(rewards)]),
            terminated=np.array([self._terminated.get(env, False)]),
            masks=fields.get("mask"),
            seed=self._seeds[env] if self._envs.seeds_each else None,
        )

    def _decode(self, fields: Fields, path: Path, leaf: Space, count: int) -> Nested:
        shape = (count, *(leaf.shape or ()))
        if leaf is _NOTHING:
            return np.zeros(count, np.int64)
        if (part := self._parts.get(path)) is None:  # the mask, perhaps once for each frame
            masks = fields["mask"].astype(leaf.dtype)
            return np.tile(masks, int(np.prod(shape)) // masks.size).reshape(shape)
        if part.field == "text":
            return fields[part.name].tolist()
        return self._numbers(fields, part).reshape(shape).astype(leaf.dtype)

    def _numbers(self, fields: Fields, part: Part) -> np.ndarray:
        stored = fields[part.field][:, part.columns]
        if part.field == "index":
            return self._envs.layout.observations.digits[part.path].values(stored)
        return stored
