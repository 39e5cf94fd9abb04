"""Train the travelling salesman on 5 to 20 cities, and compare its tours with nearest neighbour's.

python -m benchmarks.tours 1 2 3

The settings were tuned on seeds from 101.
"""

import sys
import tempfile
import time
from statistics import fmean

from briskrl import load_policy, train
from examples.salesman import Salesman, nearest_neighbour

SIZES, INSTANCES = (20, 30, 50), 1000


def mean_length(choose, cities):
    env, lengths = Salesman(cities, cities), []
    for seed in range(10**6, 10**6 + INSTANCES):
        observation, _ = env.reset(seed=seed)
        length, is_over = 0.0, False
        while not is_over:
            observation, reward, is_over, _, _ = env.step(choose(observation))
            length -= reward
        lengths.append(length)
    return fmean(lengths)


def row(name, seconds, choose):
    lengths = " | ".join(f"{mean_length(choose, cities):.3f}" for cities in SIZES)
    print(f"| {name} | {seconds} | {lengths} |", flush=True)


def main(seeds):
    print(f"| policy | seconds | {' | '.join(f'{each} cities' for each in SIZES)} |")
    row("nearest neighbour", "", nearest_neighbour)
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            train(experiment="salesman", seed=seed, log_dir=folder, use_wandb=False)
            seconds, policy = time.perf_counter() - started, load_policy(folder)
        row(f"seed {seed}", f"{seconds:.0f}", lambda x, policy=policy: policy.predict(x)[0])


if __name__ == "__main__":
    main([int(each) for each in sys.argv[1:]] or [1, 2, 3])
