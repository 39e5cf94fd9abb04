"""Encoders turn an observation's fields into the actor's features and the critic's."""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from briskrl.devices import to_device
from briskrl.errors import UserError, did_you_mean
from briskrl.imports import instantiate, locate, named_by
from briskrl.networks.entities import Elements, EntitySizes, Graph, SetEncoder, read_sets
from briskrl.networks.images import IMAGE_ENCODERS, FlatImage, ImageEncoder, channels_first
from briskrl.networks.layers import one_hot
from briskrl.networks.side_inputs import side_inputs
from briskrl.spaces.observations import Images, ObservationLayout
from briskrl.spaces.parts import Part
from briskrl.spaces.tree import Path, dotted

BUILT_IN = ("auto", "mlp", *IMAGE_ENCODERS)
Observations = dict[str, Tensor]
EncoderSetting = str | dict[str, Any] | Callable[..., nn.Module]


def images_for(encoder: EncoderSetting) -> Images:
    """Return which Boxes this `encoder` setting wants kept as images."""
    if encoder == "mlp":
        return "none"
    return "all" if isinstance(encoder, str) and encoder in IMAGE_ENCODERS else "uint8"


def check_encoder(encoder: EncoderSetting) -> EncoderSetting:
    """Return the setting in its clean form, or refuse a name that is not known."""
    if not isinstance(encoder, str) or "." in encoder or ":" in encoder:
        return encoder
    if encoder.lower() not in BUILT_IN:
        raise UserError(
            f"encoder={encoder} is neither one of {', '.join(BUILT_IN)} nor a path such as"
            f" my_module:MyNet.{did_you_mean(encoder, BUILT_IN)}"
        )
    return encoder.lower()


def build_encoder(
    layout: ObservationLayout, encoder: EncoderSetting, sizes: EntitySizes = EntitySizes()
) -> "Encoder | UserEncoder":
    if isinstance(encoder, str) and encoder in BUILT_IN:
        if encoder in IMAGE_ENCODERS and not layout.images:
            raise UserError(
                f"encoder={encoder} needs an image, and no part of {layout.space} is stored as one."
                " The config's own `encoder` decides which are, and not what a hook passes on."
            )
        return Encoder(layout, encoder, sizes)
    if isinstance(encoder, dict):
        target = encoder.get("_target_", "")
        factory = locate(target) if isinstance(target, str) else target
        offered = named_by(factory, {"observation_space": layout.space})
        return UserEncoder(layout, instantiate({**offered, **encoder}), sizes)
    factory = locate(encoder) if isinstance(encoder, str) else encoder
    if isinstance(factory, nn.Module):
        return UserEncoder(layout, factory, sizes)
    return UserEncoder(
        layout, factory(**named_by(factory, {"observation_space": layout.space})), sizes
    )


def _brightest(part: Part) -> float | None:
    return float(np.max(part.space.high)) if part.space.dtype == np.uint8 else None  # type: ignore[attr-defined]


class Encoder(nn.Module):
    """Joins the vector, the one-hot row, each image's features, any side inputs and each set's."""

    def __init__(self, layout: ObservationLayout, kind: str, sizes: EntitySizes) -> None:
        super().__init__()
        self.layout = layout
        self.images = nn.ModuleDict()
        self.actor_size = layout.actor_sizes[0] + layout.actor_sizes[2]
        self.critic_size = layout.critic_sizes[0] + layout.critic_sizes[2]
        for part in layout.images:
            shape, brightest = part.space.shape or (), _brightest(part)
            image = (
                FlatImage(shape, brightest)
                if kind == "mlp"
                else ImageEncoder(kind, shape, brightest)
            )
            self.images[part.field] = image
            self.critic_size += image.size
            if not part.critic_only:
                self.actor_size += image.size
        self.side = side_inputs(layout, layout.texts)
        if self.side:
            self.actor_size += self.side.actor_size
            self.critic_size += self.side.critic_size
        self.sets = nn.ModuleList(
            SetEncoder(each, self.critic_size if each.critic_only else self.actor_size, sizes)
            for each in layout.structures
        )
        for each in cast(Iterable[SetEncoder], self.sets):
            self.critic_size += each.size
            self.actor_size += 0 if each.critic_only else each.size

    def forward(self, observations: Observations) -> tuple[Tensor, Tensor]:
        images = {name: image(observations[name]) for name, image in self.images.items()}
        actor_side, critic_side = self.side(observations) if self.side else ([], [])
        critic = [*_pieces(observations, self.layout.critic_sizes), *images.values(), *critic_side]
        actor = critic
        if self.actor_size != self.critic_size:
            public = [images[part.field] for part in self.layout.images if not part.critic_only]
            actor = _pieces(observations, self.layout.actor_sizes) + public + actor_side
        pooled = [
            each(observations, _context(critic if each.critic_only else actor))
            for each in self.sets
        ]
        for_critic = _concatenate(critic + pooled)
        if actor is critic:
            return for_critic, for_critic
        shown = [x for x, each in zip(pooled, self.sets, strict=True) if not each.critic_only]
        return _concatenate(actor + shown), for_critic


def _pieces(observations: Observations, sizes: tuple[int, int, int]) -> list[Tensor]:
    vector_size, index_size, one_hot_size = sizes
    pieces = []
    if vector_size:
        pieces.append(observations["vector"][:, :vector_size])
    if index_size:
        pieces.append(one_hot(observations["index"][:, :index_size], one_hot_size))
    return pieces


def _context(pieces: list[Tensor]) -> Tensor | None:
    return _concatenate(pieces) if pieces else None


def _concatenate(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim=1)


class UserEncoder(nn.Module):
    """Feeds a user's module float tensors shaped as the space is, and takes (batch, features).

    Text is embedded beside the module, unless that has `reads_text = True` and so takes tokens.
    A Sequence comes as `Elements`, and a Graph as a `Graph`. One that only the critic sees is
    encoded beside it.
    """

    def __init__(self, layout: ObservationLayout, module: object, sizes: EntitySizes) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise UserError(f"encoder must build a torch.nn.Module, not {module!r}.")
        self.layout, self.module = layout, module
        has_only_text = all(part.field == "text" or part.critic_only for part in layout.parts)
        self._sets = [each for each in layout.structures if not each.critic_only]
        reads_text = (has_only_text and not self._sets) or getattr(module, "reads_text", False)
        beside = [part for part in layout.texts if part.critic_only or not reads_text]
        self._parts = [part for part in layout.parts if part not in beside]
        self.side = side_inputs(layout, beside)
        # The user may have put the module on its device already.
        device = next(chain(module.parameters(), module.buffers()), torch.zeros(0)).device
        if self.side:
            self.side.to(device)
        hidden = (SetEncoder(each, 0, sizes) for each in layout.structures if each.critic_only)
        self.sets = nn.ModuleList(hidden).to(device)
        example = {name: to_device(array, device) for name, array in layout.allocate(2).items()}
        was_training = module.training
        try:
            with torch.no_grad():
                actor, critic = self.eval()(example)
        except KeyError as error:
            given = [dotted(part.path) for part in self._parts if not part.critic_only]
            given += [dotted(each.path) for each in self._sets]
            raise UserError(
                f"The encoder asks for {error}, and is given {', '.join(given)}. It gets neither"
                " the action mask nor what only the critic sees."
            ) from error
        if self._sets:
            self._check_sets(example, actor)
        self.train(was_training)
        self.actor_size, self.critic_size = actor.shape[1], critic.shape[1]

    @torch.no_grad()
    def _check_sets(self, example: Observations, features: Tensor) -> None:
        """`features` are those of the example, whose sets are empty."""
        padded = {name for each in self.layout.sets for name in each.fields}
        larger = {
            k: torch.cat([x, x[:, :1]], dim=1) if k in padded else x for k, x in example.items()
        }
        try:
            fits = self(larger)[0].shape == features.shape
        except RuntimeError:
            fits = False
        if not fits:
            raise UserError(
                "The encoder must take a set with any room, since that may grow. Pool over its"
                " elements, and do not flatten them."
            )
        if not features.isfinite().all():
            raise UserError(
                "The encoder's features are not finite for an empty set. Divide by a count of at"
                " least 1, and mask with a large number in place of -inf."
            )

    def forward(self, observations: Observations) -> tuple[Tensor, Tensor]:
        parts = {part.path: self._read(part, observations) for part in self._parts}
        hidden = [parts.pop(part.path).flatten(1) for part in self._parts if part.critic_only]
        hidden += [each(observations, None) for each in self.sets]
        given: dict[Path, Tensor | Elements | Graph] = {**parts}
        given |= {each.path: read_sets(each, observations) for each in self._sets}
        inputs = given[()] if () in given else {dotted(path): x for path, x in given.items()}
        features = self.module(inputs)
        if not isinstance(features, Tensor) or features.ndim != 2:
            got = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
            raise UserError(f"The encoder must return one tensor (batch, features), not {got}.")
        actor_side, critic_side = self.side(observations) if self.side else ([], [])
        actor = _concatenate([features, *actor_side])
        if not hidden and len(actor_side) == len(critic_side):
            return actor, actor
        return actor, _concatenate([features, *hidden, *critic_side])

    def _read(self, part: Part, observations: Observations) -> Tensor:
        field = observations[part.field]
        if part.field == "vector":
            return field[:, part.columns].reshape(-1, *(part.space.shape or (1,)))
        if part.field == "text":
            return field[:, part.columns].long()
        if part.field == "index":
            columns = self.layout.one_hot_columns(part)
            return one_hot(field[:, part.columns] - columns.start, columns.stop - columns.start)
        return channels_first(field).float() / (_brightest(part) or 1)
