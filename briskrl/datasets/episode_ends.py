"""Turn a file's flags into episodes, and hold that reading to its data and to the time limit."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from briskrl.datasets.continuity import Steps
from briskrl.datasets.contract import AS_MARKED, Expected
from briskrl.errors import UserError, counted, notify

# `dones` marks an end of either kind. So does `episode_terminals`, in d3rlpy's version 1.
KINDS = {
    "terminations": ("terminations", "terminals", "terminated"),
    "truncations": ("truncations", "timeouts", "truncated"),
    "dones": ("dones", "episode_terminals"),
    "starts": ("episode_starts",),
}
_LIKE_A_FLAG = re.compile(
    r"done|termina|trunc|time_?(out|limit)|episode|traj|reset|discount|continue|absorbing"
    r"|(^|[^a-z])(ends?|last|first|starts?|masks?|indices|lengths?|finished|ep)($|[^a-z])",
    re.IGNORECASE,
)
_FEWEST_TO_JUDGE = 3  # episodes


class Flag(NamedTuple):
    name: str  # in the file
    steps: np.ndarray  # true or false for each

    @classmethod
    def read(cls, name: str, array: np.ndarray, count: int) -> "Flag":
        if array.size != count or not np.isin(array, (0, 1)).all():
            raise UserError(f"its {name} must be true or false for each step.")
        return cls(name, array.reshape(count).astype(bool))


class Ends(NamedTuple):
    """For each step, whether it is its episode's last, and whether that terminates."""

    is_last: np.ndarray
    terminated: np.ndarray
    has_finals: bool  # whether the next observations can be trusted there

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(np.flatnonzero(self.is_last), prepend=-1)


def _marked(flags: Mapping[str, Flag], steps: Steps) -> np.ndarray:
    is_last = np.zeros(steps.size, bool)
    for kind, flag in flags.items():
        is_last |= np.roll(flag.steps, -1) if kind == "starts" else flag.steps
    is_last[[*steps.seams, -1]] = True
    return is_last


def ends_as_marked(flags: Mapping[str, Flag], steps: Steps) -> Ends:
    flag = flags.get("terminations", flags.get("dones"))
    others = {kind: flags[kind] for kind in ("truncations", "starts") if kind in flags}
    terminated = flag.steps if flag else np.zeros(steps.size, bool)
    is_last = _marked(others, steps) | terminated | steps.breaks(is_exact=True)
    return Ends(is_last, terminated, bool(steps.after))


def checked_ends(flags: Mapping[str, Flag], steps: Steps, expected: Expected) -> Ends:
    """Raise if the flags contradict the observations or the time limit, or leave a doubt."""
    is_last = _marked(flags, steps)
    # Whether the file has marked ends that are no terminations, so that it knows of time limits.
    knows_limits = any(
        flags[kind].steps[1:].any() for kind in flags.keys() & {"truncations", "starts"}
    )
    has_finals = bool(steps.after)
    if steps.after:
        breaks = steps.breaks()
        _check_successors(flags, steps, is_last, breaks, knows_limits)
        has_finals = _are_finals_true(flags, steps, breaks)
        is_last |= breaks
    # True final observations, or one further row for each episode, show where the episodes end.
    is_proven = not steps.before or (has_finals and bool(is_last[:-1].any()))
    if not is_proven:
        _check_polarity(flags, steps)
        if expected.needs_episodes and not steps.after:
            _check_order(steps, expected.time_limit)
        if expected.time_limit and (flags or expected.needs_episodes):
            cuts = _time_limits(flags, steps, is_last, expected.time_limit, knows_limits)
            is_last, has_finals = is_last | cuts, has_finals and not cuts.any()
        if flags:
            _check_resets(flags, steps, is_last)
    ends = Ends(is_last, np.zeros(steps.size, bool), has_finals)
    return ends._replace(terminated=_terminations(flags, steps, ends, expected))


def _names(flags: Mapping[str, Flag]) -> str:
    return " and ".join(each.name for each in flags.values()) or "its rows"


def _check_successors(
    flags: Mapping[str, Flag],
    steps: Steps,
    is_last: np.ndarray,
    breaks: np.ndarray,
    knows_limits: bool,
) -> None:
    pairs = list(zip(steps.before, steps.after, strict=True))
    if breaks[~is_last].any() and all(np.array_equal(*pair) for pair in pairs):
        raise UserError(
            "its next observations are copies of its observations. An environment that reuses one"
            " array does that, unless each observation is copied."
        )
    unmarked, without_break = breaks & ~is_last, is_last & ~breaks
    backwards = Steps(steps.size, before=steps.after, after=steps.before)
    if unmarked.sum() >= 20 and (backwards.breaks() & ~is_last).sum() < unmarked.sum() / 10:
        raise UserError(
            "each of its observations is the following step's next observation. Either the two"
            f" arrays are swapped, or the rows are in reverse order. {AS_MARKED}"
        )
    beside = without_break & (np.roll(unmarked, 1) | np.roll(unmarked, -1))
    inner_ends = int(is_last[:-1].sum())
    is_shifted = beside[:-1].sum() > max(1, inner_ends / 2) and unmarked.mean() < 0.5
    # A buffer that has wrapped around, or a run that was restarted, leaves a few.
    is_broken = knows_limits and unmarked.sum() > len(steps.seams) + 1 + inner_ends / 10
    if is_shifted or (is_broken and not steps.are_shuffled()):
        hint = " Each mark is one step away from such a place." if is_shifted else ""
        raise UserError(
            f"by {_names(flags)}, step {unmarked.argmax():,} does not end an episode, and yet its"
            f" next observation is not the following observation. So it is at"
            f" {counted(int(unmarked.sum()), 'step')}.{hint} {AS_MARKED}"
        )


def _are_finals_true(flags: Mapping[str, Flag], steps: Steps, breaks: np.ndarray) -> bool:
    """A vector environment, and D4RL's `qlearning_dataset`, give the next episode's first."""
    marked = _marked(flags, Steps(steps.size))[:-1]
    varies = any((each != each[0]).any() for each in steps.before)
    return not (varies and marked.any() and not breaks[:-1][marked].any())


def _time_limits(
    flags: Mapping[str, Flag], steps: Steps, is_last: np.ndarray, limit: int, knows_limits: bool
) -> np.ndarray:
    """Return the ends that the time limit must have made. Early D4RL files mark none."""
    lasts = np.flatnonzero(is_last)
    lengths = np.diff(lasts, prepend=-1)
    ages = np.arange(steps.size) - np.repeat(lasts - lengths, lengths)  # 1 at a first step
    cuts = (ages % limit == 0) & ~is_last
    if not cuts.any():
        return cuts
    jumps = steps.jumps

    def has_resets_every(period: int) -> bool:
        at = (ages % period == 0) & ~is_last & (cuts if period == limit else ~cuts)
        return bool(at.any() and jumps[at].mean() > 2 * jumps[~is_last & ~at].mean())

    shorter = [limit // n for n in (2, 3, 5) if limit % n == 0 and limit > n]
    if knows_limits or not has_resets_every(limit) or any(map(has_resets_every, shorter)):
        raise UserError(
            f"by {_names(flags)}, it has an episode of {lengths.max():,} steps, and the"
            f" environment's time limit is {limit:,}. Mark each time limit in an array named"
            f" truncations, or set max_episode_steps to the data's. {AS_MARKED}"
        )
    notify(f"the dataset marks no time limits, so its episodes are cut after {limit:,} steps.")
    return cuts


def _check_polarity(flags: Mapping[str, Flag], steps: Steps) -> None:
    """Raise if a flag is true where an episode goes on, like the `not_done` of TD3's code."""
    for kind, flag in flags.items():
        marks = flag.steps[1:] if kind == "starts" else flag.steps[:-1]
        if not _FEWEST_TO_JUDGE <= (~marks).sum() < marks.sum():
            continue
        jumps = steps.jumps[:-1]
        if np.median(jumps[marks]) > 0 and jumps[~marks].mean() > 1.5 * jumps[marks].mean():
            raise UserError(
                f"its {flag.name} seems to be inverted: it is true at {marks.mean():.0%} of the"
                f" steps, and false where the observations jump. {AS_MARKED}"
            )


def _check_order(steps: Steps, time_limit: int | None) -> None:
    if (count := steps.envs_in_turn()) == time_limit != 1:
        raise UserError(
            f"its rows repeat every {count} steps, which is the time limit. They may be unmarked"
            f" episodes, or {count} environments in turn. Add truncations, or next_observations."
            f" {AS_MARKED}"
        )
    if count > 1:
        raise UserError(
            f"its rows seem to be those of {count} environments in turn. Give each episode's steps"
            f" one after another, or add next_observations. {AS_MARKED}"
        )


def _check_resets(flags: Mapping[str, Flag], steps: Steps, is_last: np.ndarray) -> None:
    """Raise if the observations jump about once for each episode, but not where it is marked."""
    count = int(is_last[:-1].sum())
    if count < _FEWEST_TO_JUDGE or steps.size < 5 * count:
        return
    jumps = steps.jumps
    largest = np.sort(jumps[~is_last])[::-1]
    reset, usual = largest[max(2, count // 3)], largest[2 * count]
    if reset > 3 * usual > 0 and np.median(jumps[:-1][is_last[:-1]]) <= usual:
        raise UserError(
            f"by {_names(flags)}, episodes end where the observations go on smoothly, and do not"
            f" end where they jump, as after step {(~is_last & (jumps >= reset)).argmax():,}."
            f" {AS_MARKED}"
        )


def _terminations(
    flags: Mapping[str, Flag], steps: Steps, ends: Ends, expected: Expected
) -> np.ndarray:
    terminal, timed_out, done = (flags.get(x) for x in ("terminations", "truncations", "dones"))
    if (flag := terminal or done) is None:
        return ends.terminated
    if timed_out and timed_out.steps.any():
        if not terminal:  # SB3 sets both at a time limit
            return np.asarray(flag.steps & ~timed_out.steps)
        is_always_both = (
            timed_out.steps.sum() >= _FEWEST_TO_JUDGE and flag.steps[timed_out.steps].all()
        )
        if is_always_both and flag.name.startswith("terminal") and expected.needs_terminations:
            raise UserError(
                f"its {flag.name} is true wherever its {timed_out.name} is. If those are time"
                f" limits, name that array dones; if the task itself ends there, terminations."
            )
        return flag.steps
    if terminal and (done or not terminal.name.startswith("terminal")):
        return flag.steps
    # Code for the old Gym sets its one flag at a time limit too.
    lasts, lengths = np.flatnonzero(ends.is_last), ends.lengths
    longest = lasts[(lengths == (expected.time_limit or lengths.max())) & flag.steps[lasts]]
    if expected.time_limit and len(longest):
        if steps.has_wrapped:  # the oldest episodes are of unknown length, and end as most do
            oldest = lasts[np.searchsorted(lasts, [0, *(each + 1 for each in steps.seams)])]
            oldest = np.setdiff1d(oldest[flag.steps[oldest]], longest)
            if 2 * len(longest) > flag.steps.sum() - len(oldest):
                longest = np.union1d(longest, oldest)
        notify(f"{flag.name} is read as a time limit in {counted(len(longest), 'episode')}.")
        return np.asarray(flag.steps & ~np.isin(np.arange(len(flag.steps)), longest))
    is_usual = len(longest) >= max(_FEWEST_TO_JUDGE, flag.steps.sum() / 5) and lengths.max() > 1
    if is_usual and expected.needs_terminations and not timed_out:
        raise UserError(
            f"its {flag.name} ends {len(longest):,} episodes after exactly {lengths.max():,} steps,"
            " and none is longer. If that is a time limit, set max_episode_steps to it. If the task"
            " itself ends there, name that array terminations."
        )
    return flag.steps


def may_be_a_flag(name: str, shape: tuple[int, ...], dtype: np.dtype) -> bool:
    """Whether an array that has not been read is worth a look."""
    is_column = bool(shape) and np.prod(shape) == shape[0] and dtype.kind in "biuf"
    return bool(is_column and ("/" not in name or _LIKE_A_FLAG.search(name)))


def refuse_unread_flag(name: str, array: np.ndarray, ends: Ends, has_marks: bool) -> None:
    """Raise if an array of another name seems to mark ends that the reading lacks."""
    values, is_last = array.ravel().astype(float), ends.is_last
    is_named = bool(_LIKE_A_FLAG.search(name))
    if len(values) != len(is_last):  # a list of positions, or of lengths
        is_whole = len(values) > 1 and (values % 1 == 0).all() and (np.diff(values) != 0).any()
        is_like = is_named and (is_whole or values.sum() == len(is_last)) and "return" not in name
        is_like &= "reward" not in name and "seed" not in name
        bounds = {0, *(np.flatnonzero(is_last) + 1).tolist()}
        agrees = any({*each.tolist()} <= bounds for each in (values, values + 1, values.cumsum()))
        agrees |= len(values) == is_last.sum() and not 0 <= values.min() <= values.max() <= 1
    elif len(kinds := np.unique(values)) == 2 and kinds[0] == 0:
        marks = values > 0 if (values > 0).mean() <= 0.5 else values == 0
        is_like = is_named or not (has_marks or (marks[1:] & marks[:-1]).any())
        agrees = bool(is_last[marks].all() or np.roll(is_last, 1)[marks].all())
    else:  # the number of each step's episode
        changes = np.diff(values)
        is_like = is_named and bool((changes >= 0).all() and (changes == 0).mean() > 0.5)
        agrees = bool(is_last[:-1][changes != 0].all())
    if is_like and not agrees:
        raise UserError(
            f"its array {name} seems to mark ends of episodes that the others do not. If so, give"
            " them as terminations, truncations or episode_starts; if not, leave it out."
            f" {AS_MARKED}"
        )
