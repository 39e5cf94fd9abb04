"""The device and the threads that a run may use."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

import torch
from threadpoolctl import threadpool_limits

from briskrl import devices
from briskrl.app.job import Job
from briskrl.cores import usable_cores
from briskrl.distributed import gpu_of_rank
from briskrl.errors import UserError, notify
from briskrl.memory import require_memory
from briskrl.networks.layers import widths
from briskrl.seeding import derive_seed, separate_randomness
from briskrl.spaces.layout import Layout

# More threads, and a GPU, are faster from this many multiply-adds in a minibatch's largest layer.
_WORK_FOR_THREADS = 256 * 256 * 256
_WORK_FOR_CUDA = 512 * 512 * 512
_BYTES_PER_FEATURE = 64  # of an element: its values and gradients, in all layers
_BYTES_PER_PARAMETER = 16  # the weight, its gradient and Adam's two moments


def claim_device(
    job: Job, layout: Layout, batch_size: int, simulators: torch.device | None = None
) -> torch.device:
    """Choose the device, and set the threads and the global generators for the rest of the run.

    It goes by the network that the config describes. The agent cannot be built first, since its
    starting weights depend on the number of threads.

    Args:
        simulators: the device that the environments are on, if they are a simulator.
    """
    config, observations = job.router.arguments("build_agent"), layout.observations
    inputs = observations.vector_size + observations.one_hot_size
    layers = [
        before * after
        for size in (config["hidden_size"], config["critic_hidden_size"] or config["hidden_size"])
        for before, after in pairwise([inputs, *widths(size, config["num_layers"])])
    ]
    if config["recurrent"]:
        layers += [4 * config["recurrent_size"] * (inputs + config["recurrent_size"])] * 2
    is_large = observations.images or config["encoder"] not in ("auto", "mlp")
    of_sets = sum(each.capacity for each in observations.sets) * config["entity_size"]
    largest = max(*layers, of_sets * config["entity_size"], 0)
    work = float("inf") if is_large else batch_size * largest
    device = choose_device(config["device"], work, simulators)
    needed = batch_size * of_sets * _BYTES_PER_FEATURE
    require_memory(needed, "A minibatch of these sets", "minibatch_size or entity_size", device)
    require_memory(sum(layers) * _BYTES_PER_PARAMETER, "The network", "its sizes", device)
    job.process.resources.enter_context(job.router.build(_thread_settings, work=work))
    job.process.resources.enter_context(separate_randomness(derive_seed(config["seed"], "run")))
    return device


def choose_device(device: str, work: float, simulators: torch.device | None = None) -> torch.device:
    if device != "auto":
        if cause := devices.why_unusable(torch.device(device)):
            raise UserError(f"device={device} cannot be used: {cause} Or give device=cpu.")
        return torch.device(device)
    if simulators and simulators != devices.CPU:
        return simulators
    kind = devices.accelerator()
    if work < _WORK_FOR_CUDA or kind is None or not devices.has_own_memory(kind):
        return devices.CPU
    if gpu_of_rank(device) is None:
        notify("this machine has more ranks than GPUs, so device=auto takes the CPU.")
        return devices.CPU
    if cause := devices.why_unusable(kind):
        notify(f"device=auto takes the CPU: {cause}")
        return devices.CPU
    return kind


@contextmanager
def _thread_settings(
    num_threads: int | str, work: float, cuda_deterministic: bool
) -> Iterator[int]:
    """Set the thread counts and determinism for a block, and then put them back."""
    automatic = usable_cores() if work >= _WORK_FOR_THREADS else 1
    threads = automatic if isinstance(num_threads, str) else num_threads
    before = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    torch.set_num_threads(threads)
    if cuda_deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    try:
        with threadpool_limits(threads, user_api="blas"):
            yield threads
    finally:
        torch.set_num_threads(before[0])
        if cuda_deterministic:
            torch.use_deterministic_algorithms(before[1])
