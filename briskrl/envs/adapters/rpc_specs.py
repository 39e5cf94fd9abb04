"""Turn a dm_env_rpc server's specs into spaces, and its tensors into their values."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from dm_env_rpc.v1 import dm_env_rpc_pb2 as messages, tensor_spec_utils, tensor_utils
from dm_env_rpc.v1.dm_env_flatten_utils import flatten_dict, unflatten_dict
from dm_env_rpc.v1.spec_manager import SpecManager
from gymnasium import spaces

from briskrl.errors import UserError, did_you_mean

_SIGNALS = ("reward", "discount")
_MOST_CHOICES = 1024  # an integer with more values than this is taken for a quantity
_LONGEST_TEXT = 4096  # Gymnasium wants a limit, which briskrl does not apply


class Specs:
    """Observations are a Dict, nested at the dots in their names. So are actions, if several.

    Args:
        observations, actions: the names, or groups of names, to use. None uses all.
    """

    def __init__(
        self,
        message: messages.ActionObservationSpecs,
        observations: Sequence[str] | None,
        actions: Sequence[str] | None,
    ) -> None:
        self.message = message
        self._observations = SpecManager(message.observations)
        self._actions = SpecManager(message.actions)
        offered = dict(self._observations.specs_by_name)
        if "reward" not in offered:
            raise UserError(
                "The server has no observation named `reward`, so there is nothing to learn from."
                f" Its observations are: {', '.join(sorted(offered))}."
            )
        signals = [offered.pop(name) for name in _SIGNALS if name in offered]
        for spec in signals:
            if set(spec.shape) - {1} or spec.dtype in (messages.STRING, messages.PROTO):
                raise UserError(f"The server's `{spec.name}` must be one number.")
        self._observed = _spaces(offered, observations, "observations")
        self._acted = _spaces(self._actions.specs_by_name, actions, "actions")
        names = [*self._observed, *(spec.name for spec in signals)]
        self.requested = [self._observations.name_to_uid(name) for name in names]
        self.observation_space = _nested(self._observed)
        first, *others = self._acted.values()
        self.action_space = _nested(self._acted) if others else first

    def pack(self, action: object) -> dict[int, messages.Tensor]:
        if len(self._acted) == 1:
            return self._actions.pack(dict.fromkeys(self._acted, action))
        return self._actions.pack(flatten_dict(action, "."))

    def unpack(self, response: messages.StepResponse) -> tuple[dict[str, Any], float, float | None]:
        """Return the observation, the reward, and the discount if the server has one."""
        if missing := set(self.requested) - set(response.observations):
            names = ", ".join(sorted(map(self._observations.uid_to_name, missing)))
            raise UserError(f"The server's step lacks observations that were requested: {names}.")
        try:
            values = self._observations.unpack(
                {x: response.observations[x] for x in self.requested}
            )
        except (TypeError, ValueError) as error:
            raise UserError(f"The server's step does not fit its specs. {error}") from None
        observation = {name: _value(values[name], space) for name, space in self._observed.items()}
        discount = float(values["discount"].item()) if "discount" in values else None
        return unflatten_dict(observation, "."), float(values["reward"].item()), discount


def _spaces(
    specs: Mapping[str, messages.TensorSpec], wanted: Sequence[str] | None, role: str
) -> dict[str, spaces.Space]:
    names = set(specs) if wanted is None else set()
    for group in [wanted] if isinstance(wanted, str) else wanted or ():
        members = {name for name in specs if f"{name}.".startswith(f"{group}.")}
        if not members:
            hint = did_you_mean(str(group), specs) or f" It has: {', '.join(sorted(specs))}."
            raise UserError(f"env_kwargs.{role} names `{group}`, which the server lacks.{hint}")
        names |= members
    if not names:
        raise UserError(f"The server has no {role} for the agent, or env_kwargs.{role} is empty.")
    # A protobuf map has another order in each process.
    return {name: _space(specs[name], role) for name in sorted(names)}


def _space(spec: messages.TensorSpec, role: str) -> spaces.Space:
    def refusal(fault: str) -> UserError:
        remedy = f"To do without it, list the others in env_kwargs.{role}."
        return UserError(f"`{spec.name}`, of the server's {role}, {fault}. {remedy}")

    shape, is_action = tuple(spec.shape), role == "actions"
    if any(size < 1 for size in shape):
        raise refusal(f"has the variable or empty shape {list(shape)}")
    if spec.dtype == messages.BOOL:
        return spaces.MultiBinary(shape) if shape else spaces.Discrete(2)
    if spec.dtype == messages.STRING and not (shape or is_action):
        return spaces.Text(_LONGEST_TEXT, min_length=0)
    if spec.dtype in (messages.STRING, messages.PROTO, messages.INVALID_DATA_TYPE):
        raise refusal(f"is {messages.DataType.Name(spec.dtype)} of shape {list(shape)}")
    try:
        bounds = tensor_spec_utils.bounds(spec)
    except ValueError as error:
        raise refusal(f"has faulty bounds ({error})") from None
    dtype = tensor_utils.data_type_to_np_type(spec.dtype)
    low, high = np.full(shape, bounds.min, dtype), np.full(shape, bounds.max, dtype)
    has_low, has_high = spec.min.WhichOneof("payload"), spec.max.WhichOneof("payload")
    if dtype.kind == "f":  # the library gives the largest finite number for an absent bound
        low = low if has_low else np.full(shape, -np.inf, dtype)
        high = high if has_high else np.full(shape, np.inf, dtype)
    elif has_high and (has_low or dtype.kind == "u"):
        counts = high.astype(float) - low.astype(float) + 1
        if not shape and counts <= _MOST_CHOICES:
            return spaces.Discrete(int(counts), start=int(low))
        if is_action and counts.max() <= _MOST_CHOICES:
            return spaces.MultiDiscrete(counts.astype(np.int64), start=low.astype(np.int64))
    return spaces.Box(low, high, shape, dtype.type)


def _nested(named: Mapping[str, spaces.Space]) -> spaces.Space:
    def as_space(tree: Any) -> spaces.Space:
        if isinstance(tree, dict):
            return spaces.Dict({key: as_space(item) for key, item in tree.items()})
        return tree

    for name in named:
        if any(other.startswith(f"{name}.") for other in named):
            raise UserError(f"The server uses `{name}` both for a tensor and for a group of them.")
    return as_space(unflatten_dict(named, "."))


def _value(value: Any, space: spaces.Space) -> object:
    if isinstance(space, spaces.Text):
        return str(value)
    if isinstance(space, spaces.Discrete):
        return int(value)
    return np.array(value, space.dtype)  # a copy, since unpacked bytes are read-only
