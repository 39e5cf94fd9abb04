"""Play a function as a tape, and hold it to what PyTorch and autograd give."""

import copy

import numpy as np
import torch

from briskrl.backends.checks import Checks
from briskrl.backends.tape.helpers import Helpers
from briskrl.backends.tape.recording import Step
from briskrl.backends.tape.taped import Taped


def with_gradients(function, inputs, parameters=()):
    """Return the function's results, and the gradient of a fixed mixture of them."""
    leaves = [x.requires_grad_() if x.is_floating_point() else x for x in inputs.values()]
    found = function(*leaves)
    results = list(found) if isinstance(found, tuple | list) else [found]
    live = [each for each in results if each.requires_grad]
    wanted = [each for each in (*leaves, *parameters) if each.requires_grad]
    slopes = []
    if live:
        weights = [torch.arange(x.numel()).float().cos().reshape(x.shape) for x in live]
        slopes = torch.autograd.grad(live, wanted, weights, materialize_grads=True)
    return {str(n): each.detach() for n, each in enumerate([*results, *slopes])}


def make_tape(function, examples, threads=1):
    """Return the tape, and the arrays that it reads."""
    arrays = {str(n): each.numpy()[None].copy() for n, each in enumerate(examples)}
    parameters = list(function.parameters()) if isinstance(function, torch.nn.Module) else []
    helpers = Helpers(threads)
    helpers.wake(threads)
    tape = Taped(
        Step(lambda inputs: with_gradients(function, inputs, parameters), function),
        arrays,
        Checks(is_on=True).history("the test"),
        helpers=helpers,
    )
    assert tape.obstacle is None, tape.obstacle
    return tape, arrays


def assert_plays_as_pytorch(function, draw, in_pytorch=(), tolerance=2e-5, threads=1):
    """Record on one draw of the inputs, and compare on two others, past the tape's own check."""
    twin = copy.deepcopy(function)
    parameters = list(twin.parameters()) if isinstance(twin, torch.nn.Module) else []
    tape, arrays = make_tape(function, draw(), threads)
    if in_pytorch is not None:
        assert {each.name for each in tape.fallbacks} == set(in_pytorch), tape.fallbacks
    for _ in range(2):
        inputs = dict(zip(arrays, draw(), strict=True))
        for name, tensor in inputs.items():
            arrays[name][0] = tensor.numpy()
        state = torch.get_rng_state()
        assert tape.player.play(0) == 0
        torch.set_rng_state(state)
        for name, expected in with_gradients(twin, inputs, parameters).items():
            assert_close(tape.results[name][0], expected, tolerance, f"result {name}")
    if isinstance(twin, torch.nn.Module):
        for found, expected in zip(function.buffers(), twin.buffers(), strict=True):
            assert_close(found.numpy(), expected, tolerance, "a buffer")


def assert_close(found, expected, tolerance, what):
    """NaN and infinity must be in the same places."""
    expected = expected.double().numpy()
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale, err_msg=what)
