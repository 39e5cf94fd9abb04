"""The tape against PyTorch's results and autograd's gradients, over random programs and shapes."""

import math
import random

import numpy as np
import pytest
import torch
from torch import distributions, nn
from torch.nn import functional

from tests.backends.reference import assert_close, assert_plays_as_pytorch, make_tape

SIZES = (1, 2, 3, 7, 16, 17, 33, 64, 70)
SPECIAL = torch.tensor([math.nan, math.inf, -math.inf, 0.0, 1.0, -1.0])

UNARY = {
    **{name: getattr(torch, name) for name in ("abs", "neg", "exp", "expm1", "tanh", "sigmoid")},
    **{name: getattr(torch, name) for name in ("sin", "cos", "erf", "square", "relu", "sign")},
    **{name: getattr(functional, name) for name in ("elu", "selu", "gelu", "silu", "softplus")},
    **{name: getattr(functional, name) for name in ("leaky_relu", "relu6", "mish", "logsigmoid")},
    "gelu by tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "elu in place": lambda x: functional.elu(x * 1, inplace=True),
    "cube": lambda x: x**3,
    "clamp": lambda x: x.clamp(-0.5, 1),
    "arithmetic": lambda x: (2 - x) * 0.5 + x / 3,
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(0),
    "cumsum": lambda x: x.cumsum(-1),
    "flip": lambda x: x.flip(0),
    "nan_to_num": lambda x: x.nan_to_num(2, 3, -3),
    "masked_fill": lambda x: x.masked_fill(x > 0.5, -2),
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "centred": lambda x: x - x.mean(0, keepdim=True),
    "less its max": lambda x: x - x.amax(-1, keepdim=True),
    "plus its min": lambda x: x + x.min(0, keepdim=True).values,
    "rolled": lambda x: torch.cat([x[..., 1:], x[..., :1]], -1),
    "detached": lambda x: x.detach() * x,
    "written into": lambda x: _written_into(x),
}
PARTIAL = {  # steep, stepped or undefined in places, so that rounding may not come before them
    **{name: getattr(torch, name) for name in ("log", "log1p", "log2", "sqrt", "rsqrt", "atanh")},
    **{name: getattr(torch, name) for name in ("reciprocal", "floor", "ceil", "round", "trunc")},
    **{f"power {p}": lambda x, p=p: x**p for p in (0, 0.5, -1, -2, 1.7)},
    "as an exponent": lambda x: 2**x,
    "tests": lambda x: (x.isnan(), x.isinf(), x.isfinite(), ~(x > 0) | (x == 1), (x <= 0).any(0)),
    "positions": lambda x: (x.argmax(), x.argmin(0), x.max(-1).indices, x.max()),
    "logsumexp": lambda x: x.logsumexp(-1),
    "norm": lambda x: x.norm(dim=0),
    "sums": lambda x: (x.sum(), x.mean(-1), x.sum(0)),
}
BINARY = {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "maximum", "minimum")},
    "scaled": lambda a, b: torch.add(a, b, alpha=-2),
    "where": lambda a, b: torch.where(a > 0.25, a, b),
    "broadcast": lambda a, b: a * b[..., :1] + b[:1],
    "lerp": lambda a, b: torch.lerp(a, b, 0.7),
}


def _written_into(x):
    result = x.clone()
    before = result[:1] + 0
    result[..., 0] = 2
    result[:1].mul_(3)
    return result + before


def drawing(shape, count, special=0.0):
    def draw():
        tensors = [2 * torch.randn(shape) for _ in range(count)]
        for tensor in tensors:
            chosen = SPECIAL[torch.randint(len(SPECIAL), shape)]
            tensor.copy_(torch.where(torch.rand(shape) < special, chosen, tensor))
        return tensors

    return draw


def seeded(seed):
    torch.manual_seed(sum(map(ord, str(seed))) if isinstance(seed, str) else seed)
    return random.Random(seed)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*UNARY, *PARTIAL, *BINARY])
def test_each_operation_with_nan_and_infinity(name):
    generator, function = seeded(name), (UNARY | PARTIAL | BINARY)[name]
    for axes in (1, 2, 3):
        shape = tuple(generator.choices(SIZES, k=axes))
        draw = drawing(shape, 1 + (name in BINARY), special=0.1 / axes)
        if name in ("gelu", "gelu by tanh"):  # torch's own two forms differ on infinity
            draw = lambda draw=draw: [draw()[0].nan_to_num(math.nan, 50, -50)]  # noqa: E731
        if "elu" in name.split() or name == "selu":  # and on the slope at NaN
            draw = lambda draw=draw: [draw()[0].nan_to_num(0, math.inf, -math.inf)]  # noqa: E731
        assert_plays_as_pytorch(function, draw)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(150))
def test_generated_programs(seed):
    generator = seeded(seed)
    shape = tuple(generator.choices(SIZES[:7], k=generator.randint(1, 4)))[: 4 if seed % 5 else 2]
    shape = tuple(min(size, 7) for size in shape[:-2]) + shape[-2:]
    has_special = seed % 3 == 0
    unary = [
        f
        for name, f in UNARY.items()
        if not name.startswith(("gelu", "elu", "selu", "sign", "cube"))
    ]
    steps = []
    for count in range(2, 2 + generator.randint(2, 9)):
        kind = generator.choice([unary, unary, list(BINARY.values()), [_product]])
        sources = generator.choices(range(count), k=1 if kind is unary else 2)
        steps.append((generator.choice(kind), sources))

    def program(*inputs):
        values = list(inputs)
        for function, sources in steps:
            values.append(function(*(values[n] for n in sources)))
            if not has_special:
                values[-1] = values[-1].clamp(-3, 3)
        return values[-2:]

    draw = drawing(shape, 2, special=2 / math.prod(shape) * has_special)
    assert_plays_as_pytorch(program, draw, tolerance=1e-3 if has_special else 2e-4)


def _product(a, b):
    return a * (a @ b) if a.ndim == 1 else (a @ b.mT / a.shape[-1]) @ a / a.shape[-2]


class Calling(nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, *inputs):
        return self.function(*self.parts, *inputs)


def _flat(result):
    return [each for part in result for each in (part if isinstance(part, tuple) else [part])]


def _layers(generator):
    """Return modules by name, each with the shape of its input."""
    n, d, e = (generator.choice(SIZES[3:]) for _ in range(3))
    small = lambda: generator.randint(1, 3)  # noqa: E731
    c, side, size = generator.choice([1, 3, 4, 20]), generator.randint(7, 11), small()
    image = (small(), c, side, side + 1)
    geometry = {"stride": (small(), small()), "padding": small() - 1, "dilation": small() % 2 + 1}
    attention = nn.MultiheadAttention(8, 2, batch_first=True)
    causal = lambda x: functional.scaled_dot_product_attention(x, x, x, is_causal=True)  # noqa: E731
    return {
        "linear": (nn.Linear(d, e), (generator.choice(SIZES), d)),
        "narrow linear": (nn.Linear(d, small(), bias=False), (2, n, d)),
        "deep linear": (nn.Linear(300, 130), (n, 300)),
        "layer norm": (nn.LayerNorm(d), (n, d)),
        "layer norm of images": (nn.LayerNorm(image[1:], elementwise_affine=False), image),
        "rms norm": (nn.RMSNorm(d), (n, d)),
        "batch norm": (nn.BatchNorm1d(d), (n, d)),
        "batch norm of images": (nn.BatchNorm2d(c), image),
        "frozen batch norm": (nn.BatchNorm2d(c).eval(), image),
        "convolution": (nn.Conv2d(c, e, (size, small()), **geometry), image),
        "convolutions": (
            nn.Sequential(nn.Conv2d(c, 5, 3), nn.Tanh(), nn.Conv2d(5, 4, 2, 2), nn.Flatten()),
            image,
        ),
        "convolution in 1d": (nn.Conv1d(c, 5, size, stride=small(), padding=1), image[:3]),
        "max pool": (nn.MaxPool2d(size + 1, small(), padding=small() % 2), image),
        "average pool": (nn.AvgPool2d(size + 1, small(), padding=small() % 2), image),
        "global pool": (nn.AdaptiveAvgPool2d(1), image),
        "padding": (nn.ZeroPad2d((1, 2, 0, 1)), image),
        "gru cell": (nn.GRUCell(d, e), (n, d)),
        "lstm cell": (nn.LSTMCell(d, e), (n, d)),
        "gru": (Calling(lambda core, x: core(x), nn.GRU(d, e)), (3, n, d)),
        "lstm": (Calling(lambda core, x: _flat(core(x)), nn.LSTM(d, e, 2)), (3, n, d)),
        "attention": (Calling(lambda layer, x: layer(x, x, x), attention), (3, n, 8)),
        "causal attention": (causal, (2, 2, n, d)),
        "transformer": (nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True), (3, n, 8)),
        "embedding": (
            Calling(lambda table, x: table(x.abs().long().clamp(max=4)), nn.Embedding(5, d, 1)),
            (n, 3),
        ),
        "moments": (lambda x: (x.var(0), x.std(), x.std(-1, correction=0)), (n, d)),
        "losses": (_losses, (2, n, d)),
        "indexing": (_indexing, (n, d)),
    }


def _losses(pair):
    names = "mse_loss", "huber_loss", "smooth_l1_loss", "l1_loss"
    results = [getattr(functional, name)(*pair) for name in names]
    labels = pair[1].detach().argmax(1)
    results.append(functional.cross_entropy(pair[0], labels))
    return [*results, functional.binary_cross_entropy_with_logits(pair[0], pair[1].sigmoid())]


def _indexing(x):
    rows, best = torch.arange(len(x)), x.argmax(1)
    return (
        x[rows, best],
        x[best.clamp(max=3) - 2],
        x[:, [0, 2, 2]],
        ((best - 4) % 3, (best - 4) // 3)[len(x) % 2],
        x.gather(1, best[:, None].expand(-1, 3)),
        x.index_select(1, best),
        x * functional.one_hot(best, x.shape[1]),
        torch.stack([x[0], x[-1]], 1).repeat(2, 1, 3),
        x[1::2, 1:-1].tril(1),
        torch.zeros_like(x).index_put((best.clamp(max=1),), x, accumulate=True),
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", _layers(random.Random(0)))
@pytest.mark.parametrize("seed", range(3))
def test_layers(name, seed):
    function, shape = _layers(seeded(seed))[name]
    for parameter in function.parameters() if isinstance(function, nn.Module) else ():
        parameter.data += 0.1 * torch.randn_like(parameter)
    assert_plays_as_pytorch(function, drawing(shape, 1), tolerance=1e-4)


@pytest.mark.parametrize("name", ["linear", "layer norm", "convolution", "max pool", "gru cell"])
def test_layers_pass_on_nan(name):
    function, shape = _layers(seeded(5))[name]

    def draw():
        x = torch.randn(shape)
        x.view(-1)[torch.randint(x.numel(), (2,))] = math.nan
        return [x]

    assert_plays_as_pytorch(function, draw, tolerance=1e-4)


def _normal(a, b, x):
    first, second = distributions.Normal(a, b.exp()), distributions.Normal(x, 2.0)
    squashed = distributions.TransformedDistribution(first, distributions.TanhTransform())
    kl = distributions.kl_divergence(first, second)
    return first.log_prob(x), first.entropy(), kl, squashed.log_prob(0.9 * x.tanh())


def _categorical(a, b, x):
    first, second = distributions.Categorical(logits=a), distributions.Categorical(b.softmax(-1))
    kl = distributions.kl_divergence(first, second)
    return first.log_prob(x.argmax(-1)), first.entropy(), second.entropy(), kl


def _beta(a, b, x):
    beta = distributions.Beta(functional.softplus(a) + 0.1, functional.softplus(b) + 1)
    return beta.log_prob((x / 2).sigmoid()), beta.entropy(), beta.mean


@pytest.mark.parametrize("function", [_normal, _categorical, _beta])
def test_torchs_distributions(function):
    seeded(0)
    assert_plays_as_pytorch(function, drawing((20, 5), 3), tolerance=1e-4)


@pytest.mark.parametrize(
    ("function", "in_pytorch"),
    [
        (nn.Dropout(0.3), ["bernoulli_"]),
        (lambda x: x + torch.randn_like(x.T).T * torch.rand(9), ["randn_like", "rand"]),
        (lambda x: distributions.Normal(x, 1.0).rsample(), ["normal_"]),
        (lambda x: x.tanh().sort(0).values * x.topk(2).indices.sum(), ["sort", "topk"]),
        (lambda x: (x.double() * 2).float() + 1, ["_to_copy", "mul"]),
        (lambda x: x.tanh().prod(0), None),
        (nn.Sequential(nn.Unflatten(1, (3, 3)), nn.Conv1d(3, 6, 2, groups=3)), None),
    ],
)
def test_what_has_no_kernel_is_done_by_pytorch_between_two_stretches(function, in_pytorch):
    seeded(0)
    assert_plays_as_pytorch(function, drawing((20, 9), 1), in_pytorch)


@pytest.mark.parametrize("name", ["tanh", "sigmoid", "exp", "expm1", "log", "log1p", "erf"])
def test_functions_are_accurate_to_float32(name):
    sizes = np.concatenate([np.linspace(0, 30, 30_001), np.logspace(-37, 38, 3000)])
    values = torch.tensor(np.concatenate([sizes, -sizes]), dtype=torch.float32)
    tape, _ = make_tape(lambda x: getattr(torch, name)(x.detach()), [values])
    assert tape.player.play(0) == 0
    expected = getattr(torch, name)(values.double()).float()
    np.testing.assert_allclose(tape.results["0"][0], expected, rtol=1e-6, atol=1e-38)


@pytest.mark.parametrize(
    ("function", "value"),
    [
        (lambda x: x[x.long()], 4),
        (lambda x: x.gather(0, x.long()), -1),
        (lambda x: functional.one_hot(x.long(), 3), 3),
        (lambda x: x.long(), math.nan),
        (lambda x: x.long() * x.long() + 1, 5000),  # too large for a float32 to hold
        (lambda x: x.digamma(), -0.5),
        (lambda x: distributions.Normal(x, x).entropy(), -1),
    ],
)
def test_a_value_that_the_kernels_cannot_handle_is_handed_back(function, value):
    tape, arrays = make_tape(function, [torch.ones(4)])
    assert tape.player.play(0) == 0
    arrays["0"][0, 2] = value
    assert tape.player.play(0) == 1


def test_the_product_is_right_at_every_edge():
    generator = seeded(0)
    for rows, columns in zip(range(1, 100), generator.sample(range(1, 140), 99), strict=True):
        terms = generator.choice([1, 5, 97, 200])
        height = rows % 31 + 1 + 383 * (rows % 10 == 1) * (1 + rows % 3)  # some span several bands
        a, b = torch.randn(height, terms), torch.randn(terms, columns)
        tape, _ = make_tape(lambda a, b: (a @ b).detach(), [a, b])
        tape.player.play(0)
        np.testing.assert_allclose(tape.results["0"][0], a @ b, atol=1e-4)


@pytest.mark.parametrize("threads", [2, 3, 8])
def test_threads_change_no_bit(threads):
    seeded(0)
    towers = [
        nn.Sequential(
            nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(3200, 200), nn.LayerNorm(200)
        )
        for _ in range(2)
    ]
    for module in (towers[0], Calling(lambda a, b, x: (a(x), b(x)), *towers)):
        x = torch.randn(50, 3, 12, 12)
        one, many = (make_tape(module, [x], count)[0] for count in (1, threads))
        assert many.threads > 1 and one.player.play(0) == 0
        for _ in range(20):
            assert many.player.play(0) == 0
            assert all(np.array_equal(one.results[k], many.results[k]) for k in one.results)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_generated_views_and_writes(seed):
    """Values share memory, are written through one view, and are read through another."""
    generator = seeded(seed)
    side = 13 if seed % 6 == 0 else 5  # large enough for threads
    shape = [generator.randint(2, side) for _ in range(generator.randint(3, 5))]
    plan = [(generator.randrange(9), generator.random(), generator.random()) for _ in range(14)]

    def program(x):
        values = [x.detach() * 1]
        for kind, first, second in plan:
            value = values[int(first * len(values))]
            axis = int(second * value.ndim)
            if kind == 0:
                value = value.movedim(axis, 0).transpose(1, -1)
            elif kind == 1:
                value = value.narrow(axis, value.shape[axis] // 3, -(-value.shape[axis] // 2))
            elif kind == 2:
                value = value.contiguous().view(-1).view(value.shape[::-1])
            elif kind == 3:
                value.mul_(0.5).add_(first)
            elif kind == 4:
                value.select(axis, -1).copy_(value.select(axis, 0).tanh())
            elif kind == 5:
                value = value.clone() if second < 0.5 else torch.ones_like(value)
            elif kind == 6:
                value = value.tanh() + value.mean([0, axis] if axis else [0], keepdim=True)
            elif kind == 7:
                value = (value @ value.mT).tanh()
            else:
                value = torch.cat([value, value.tanh()], axis)[..., ::2]
            values.append(value)
        return values

    assert_plays_as_pytorch(program, drawing(shape, 1), tolerance=1e-4, threads=1 + seed % 4)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.permute(3, 2, 1, 0).contiguous().view(-1) * 2,
        lambda x: x.long() % (2**31 - 1) % 7,
        lambda x: x.long().clamp(min=1) ** -x.long().abs(),
        lambda x: functional.pad(x.long(), (1, 1), value=0.5),
        lambda x: (255 * (x > 0)).byte() == -1,
        lambda x: (x > 1).any(dim=()),
        lambda x: torch.zeros(8, 8)[:, ::2].normal_() + x.sum(),
        lambda x: (x.bfloat16() + torch.ones(2, dtype=torch.bfloat16)).float(),
        lambda x: x.detach().abs().add(1).polygamma_(1),
    ],
)
def test_corners(function):
    seeded(0)
    tape, _ = make_tape(function, [x := 3 * torch.randn(5, 4, 3, 2)])
    state = torch.get_rng_state()
    if tape.player.play(0) == 0:  # or it has handed the step back
        torch.set_rng_state(state)
        assert_close(tape.results["0"][0], function(x), 1e-6, "the result")


@pytest.mark.parametrize("rows", [1, 5, 40])
def test_a_product_with_a_one_hot_matrix(rows):
    def layer(weights, bias, numbers):
        hot = functional.one_hot((numbers.abs() * 20).long() % 70, 70).float()
        return functional.linear(hot, weights, bias).tanh()

    torch.manual_seed(rows)
    assert_plays_as_pytorch(layer, lambda: [torch.randn(x) for x in ((19, 70), 19, rows)])
