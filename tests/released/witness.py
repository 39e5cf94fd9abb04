"""The callback that the saved runs name. Its name and its state are in their checkpoints."""

import json
from pathlib import Path

from briskrl import Callback

PROBES = [[0, 0, 0], [1, 1, 2], [0, 2, 4]]


def answers(policy):
    """Return a policy's values, and its chances of action 1, along one episode of `Cues`."""
    values, chances, state = [], [], None
    for observation in PROBES:
        values.append(float(policy.value(observation, state)))
        chances.append(policy.distribution(observation, state).probs.flatten()[1].item())
        _, state = policy.predict(observation, state)
    return {"values": values, "chances": chances}


class Witness(Callback):
    """Counts a rank's episodes over the whole run, and lists this process's in a file."""

    def __init__(self):
        self.count, self.episodes = 0, []

    def on_episode(self, run, episode):
        self.count += 1
        facts = "seed", "task", "length", "return", "success", "replayed"
        self.episodes.append({fact: episode[fact] for fact in facts})

    def on_end(self, run):
        seen = {"count": self.count, "episodes": self.episodes}
        Path(f"rank{run.rank}.json").write_text(json.dumps(seen))

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Tally(Callback):
    """Has no `state_dict`, so its attributes are saved for it."""

    def __init__(self):
        self.lengths, self.total = [], 0.0

    def on_episode(self, run, episode):
        self.lengths.append(episode.length)
        self.total += episode.return_
