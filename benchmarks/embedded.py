"""Exported C: a closed loop against `mode=eval`, its size on a Cortex-M4, and the time of a call.

    python -m benchmarks.embedded

It needs cc, and Debian's gcc-arm-none-eabi and libnewlib-arm-none-eabi.
"""

import ctypes
import re
import subprocess
import tempfile
from pathlib import Path
from statistics import fmean

import gymnasium
import numpy as np

from briskrl import train
from examples.salesman import Salesman

RUNS = {
    "CartPole, PPO": ({}, lambda: gymnasium.make("CartPole-v1")),
    "CartPole, LSTM": ({"recurrent": "lstm"}, lambda: gymnasium.make("CartPole-v1")),
    "Pendulum, SAC": (
        {"algorithm": "sac", "env": "Pendulum-v1", "num_frames": 10_000},
        lambda: gymnasium.make("Pendulum-v1"),
    ),
    "salesman, 20 cities": ({"experiment": "salesman", "num_frames": 100_000}, Salesman),
}
CORTEX_M4 = ["-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16", "-Os"]
TYPES = {"float": "f4", "int64_t": "i8", "uint8_t": "u1", "bool": "?"}
TIMER = """
#include <stdio.h>
#include <time.h>
#define main test_main
#include "policy_test.c"
#undef main
int main(void) {
    policy_state state;
    policy_output output;
    long calls = 0, count = sizeof cases / sizeof *cases;
    policy_reset(&state);
    while (clock() < CLOCKS_PER_SEC)
        for (int i = 0; i < 1000; i++) policy_act(&cases[calls++ % count].input, &state, &output);
    printf("%.1f", 1e6 * clock() / CLOCKS_PER_SEC / calls);
}
"""


class CPolicy:
    """Compiles a folder's policy.c, and calls it. Its structs are NumPy records."""

    def __init__(self, folder, flags=()):
        library = Path(tempfile.mkdtemp(dir=folder)) / "policy.so"
        command = ["cc", *flags, "-O2", "-shared", "-fPIC", "policy.c", "-lm", "-o", library]
        subprocess.run(command, cwd=folder, check=True)
        self.library, header = ctypes.CDLL(library), (Path(folder) / "policy.h").read_text()
        self.input, self.output, state = (_struct(header, x) for x in ("input", "output", "state"))
        self.state = ctypes.create_string_buffer(state.nbytes)
        self.reset()

    def reset(self):
        self.library.policy_reset(self.state)

    def act(self, observation):
        """Return the status. The action is in `output`."""
        self.input[...] = np.zeros((), self.input.dtype)
        self._fill("", observation)
        inputs, outputs = (ctypes.c_void_p(x.ctypes.data) for x in (self.input, self.output))
        return self.library.policy_act(inputs, self.state, outputs)

    def _fill(self, key, value):
        if isinstance(value, gymnasium.spaces.GraphInstance):
            value = {name: x for name, x in value._asdict().items() if x is not None}
        if isinstance(value, dict):
            for name, each in value.items():
                self._fill(f"{key}_{name}", each)
        elif key == "_action_mask":
            self.input["action_mask"] = value
        elif f"mask{key}" in self.input.dtype.names or key.endswith("edge_links"):
            for row, element in enumerate(value):
                parts = element.items() if isinstance(element, dict) else [("", element)]
                for name, part in parts:
                    self.input[f"observation{key}_{name}".rstrip("_")][row] = part
                self.input[f"mask{key}".replace("edge_links", "edges")][row] = True
        else:
            self.input[f"observation{key}"] = value


def _struct(header, name):
    body = re.search(rf"{{([^{{]*)}} policy_{name};", header)[1]
    members = [
        (member, TYPES[kind], tuple(map(int, re.findall(r"\d+", axes))))
        for kind, member, axes in re.findall(r"(\w+) (\w+)(\S*);", body)
    ]
    return np.zeros((), np.dtype(members, align=True))


def play(policy, env, seed):
    """Return one episode's return."""
    observation, _ = env.reset(seed=seed)
    policy.reset()
    total, is_over = 0.0, False
    while not is_over:
        assert policy.act(observation) == 0
        observation, reward, *flags, _ = env.step(policy.output["action"].copy()[()])
        total, is_over = total + reward, any(flags)
    return total


def sizes_on_cortex(folder):
    """Return the bytes of flash, of static memory and of the largest stack frame."""
    command = ["arm-none-eabi-gcc", "-std=c99", *CORTEX_M4, "-fstack-usage", "-c", "policy.c"]
    subprocess.run(command, cwd=folder, check=True)
    table = subprocess.check_output(["arm-none-eabi-size", "policy.o"], cwd=folder, text=True)
    text, data, bss = map(int, table.splitlines()[1].split()[:3])
    frames = (line.split("\t")[1] for line in (folder / "policy.su").read_text().splitlines())
    return text + data, data + bss, max(map(int, frames))


def microseconds(folder):
    (folder / "timer.c").write_text(TIMER)
    subprocess.run(["cc", "-O2", "policy.c", "timer.c", "-lm"], cwd=folder, check=True)
    return subprocess.check_output(["./a.out"], cwd=folder, text=True)


def main():
    seeds, lines = list(range(20)), []
    for name, (settings, make) in RUNS.items():
        with tempfile.TemporaryDirectory() as place:
            folder = Path(place)
            train(**settings, log_dir=folder, use_wandb=False)
            train(mode="export", export_format="c", load_path=folder)
            played = train(mode="eval", load_path=folder, eval_seeds=seeds, use_wandb=False)
            policy, env = CPolicy(folder), make()
            total = fmean(play(policy, env, seed) for seed in seeds)
            sizes = " | ".join(f"{each / 1000:.1f}" for each in sizes_on_cortex(folder))
            time = microseconds(folder)
        lines.append(f"| {name} | {played['eval/return']:.4f} | {total:.4f} | {sizes} | {time} |")
    print("| policy | mode=eval | from C | flash, kB | static, kB | stack, kB | µs a call |")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
