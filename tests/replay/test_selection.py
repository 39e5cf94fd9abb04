import numpy as np
import pytest

from briskrl.errors import UserError
from briskrl.replay.selection import SumTree
from tests.replay.reference import (
    World,
    assert_close,
    assert_frequencies,
    build,
    drawable,
    numbers,
    read,
    seeds,
)

SIZES = [1, 2, 31, 32, 33, 1023, 1024, 1025, 32**3 + 1]
KINDS = {"steps": {}, "stacks": {}, "sequences": {"sequences": (1, 3, 2), "n_step": 2}}


def played(seed, rollouts, padding=None, **settings):
    world = World.at_random(seed, padding=padding, voids=0)
    buffer = build(world, 24, **settings)
    for _ in range(rollouts):
        world.feed(buffer, steps=5)
    return world, buffer


def counts_of(buffer, rows):
    counts = np.bincount(rows, minlength=buffer.ring.shape.capacity)
    assert not counts[~buffer.ring.is_drawable].any()
    return counts[drawable(buffer)]


@pytest.mark.parametrize("rollouts", [1, 12], ids=["nearly empty", "wrapped"])
def test_uniform_selection_draws_every_step_alike(rollouts):
    for seed in seeds(4):
        world, buffer = played(seed, rollouts, "any" if seed % 2 else None)
        for count in 1, 7, 10_000:
            rows = buffer.draw(count, world.random)["rows"]
            assert len(rows) == count
        assert_frequencies(counts_of(buffer, rows), np.ones(buffer.size))


@pytest.mark.parametrize("priority", [0, 0.6])
def test_a_buffer_without_steps_says_so(priority):
    world = World(0, 2, voids=1)
    buffer = build(world, 10, priority=priority)
    for _ in range(2):
        with pytest.raises(UserError, match="holds no step"):
            buffer.draw(4, world.random)
        world.feed(buffer)


@pytest.mark.parametrize("settings", [{}, {"priority": 0.6}, {"priority": 0.6, "goals": 4}])
def test_the_example_has_the_shapes_and_types_of_a_draw(settings):
    world, buffer = played(0, 2, **settings)
    example, drawn = (
        {name: (each.shape, each.dtype) for name, each in arrays.items()}
        for arrays in (buffer.example(6), buffer.draw(6, world.random))
    )
    assert example == drawn


@pytest.mark.parametrize("size", SIZES)
def test_the_sum_tree_finds_what_a_running_sum_does(size):
    for seed in seeds(1):
        random, tree, leaves = np.random.default_rng(seed), SumTree(size), np.zeros(size)
        for count in size, 1, 5, 100:  # whole numbers, so that every sum is exact
            places = random.integers(size, size=count)
            leaves[places] = random.integers(0, 4, count)
            places = np.append(places, size - 1)
            leaves[-1] += 1
            tree.set(places, leaves[places])
            sums = leaves.cumsum()
            assert tree.total == sums[-1]
            masses = np.append(random.integers(2 * sums[-1], size=200) / 2, [0, sums[-1] - 0.5])
            assert np.array_equal(tree.find(masses), sums.searchsorted(masses, "right"))


@pytest.mark.parametrize("size", SIZES)
def test_with_extreme_priorities_the_sum_tree_never_finds_an_empty_leaf(size):
    for seed in seeds(2):
        random, tree = np.random.default_rng(seed), SumTree(size)
        leaves = 10 ** random.uniform(-38, 38, size) * (random.random(size) < 0.2)
        leaves[random.integers(size)] = 1e-38
        tree.set(np.arange(size), leaves)
        sums, total = leaves.cumsum(), tree.total
        edges = random.choice(sums, 50)
        masses = np.concatenate([random.random(50) * total, edges, np.nextafter(edges, 0)])
        masses = np.append(masses, [0, total, total * (1 + 1e-15)])
        found = tree.find(masses)
        assert (leaves[found] > 0).all()
        assert (sums[found] - leaves[found] - 1e-12 * total <= masses).all()
        assert (masses <= sums[found] + 1e-12 * total).all()


def test_a_huge_priority_leaves_no_trace_in_the_sum_tree():
    tree, places = SumTree(2000), np.arange(2000)
    tree.set(places, np.full(2000, 2.0**-100))
    tree.set(places[77:78], np.array([1e38]))
    tree.set(places[77:78], np.zeros(1))
    assert tree.total == 1999 * 2.0**-100


@pytest.mark.parametrize("priority", [0.5, 1])
def test_rows_are_drawn_by_their_errors_and_weighted_against_that(priority):
    for seed in seeds(3):
        world, buffer = played(seed, 12, priority=priority)
        buffer.draw(1, world.random)
        errors = world.random.uniform(0.2, 5, buffer.ring.shape.capacity).astype(np.float32)
        buffer.selection.update(drawable(buffer), errors[drawable(buffer)])
        chances = errors.astype(float) ** priority
        batches = [buffer.draw(count, world.random) for count in [3] * 100 + [10_000]]
        for drawn in batches[0], batches[-1]:
            weights = chances[drawn["rows"]] ** -0.4
            assert_close(drawn["weights"], weights / weights.max())
            assert_close(read(buffer, drawn).weights, drawn["weights"])
        assert_frequencies(counts_of(buffer, batches[-1]["rows"]), chances[drawable(buffer)])
        small = np.concatenate([drawn["rows"] for drawn in batches[:-1]])
        assert len(set(small.tolist())) > 3  # not the same place in each share every time


def test_a_row_without_error_can_be_drawn_and_an_error_that_is_not_finite_changes_nothing():
    world, buffer = played(0, 2, priority=0.6)
    rows = drawable(buffer)
    buffer.draw(1, world.random)
    for error in 0, np.nan, np.inf:
        buffer.selection.update(rows, np.full(len(rows), error, np.float32))
        assert buffer.draw(len(rows), world.random)["rows"].tolist() == rows.tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_new_rows_have_the_highest_priority_so_far_and_only_drawable_rows_have_any(kind):
    for seed in seeds(5):
        padding = "any" if kind == "stacks" or (kind == "sequences" and seed % 2) else None
        world, buffer = played(seed, 0, padding, priority=1, **KINDS[kind])
        random, priorities, highest = world.random, {}, 1
        for _ in range(10):
            for _ in range(random.integers(0, 4)):
                world.feed(buffer)
            if not len(rows := drawable(buffer)):
                continue
            names = zip(*buffer.ring.positions(rows), strict=True)
            names = dict(zip(rows.tolist(), names, strict=True))
            expected = np.array([priorities.setdefault(name, highest) for name in names.values()])
            # Each equal share gives one row, so a row's count is within two of its due.
            counts = counts_of(buffer, buffer.draw(1000, random)["rows"])
            assert np.abs(counts - 1000 * expected / expected.sum()).max() < 2.01

            chosen = np.unique(buffer.draw(8, random)["rows"])
            errors = random.uniform(0.3, 1.5 * highest, len(chosen)).astype(np.float32)
            buffer.selection.update(chosen, errors)
            priorities |= {names[row]: errors[place] for place, row in enumerate(chosen.tolist())}
            highest = max(highest, errors.max())


def test_priorities_stay_with_their_steps():
    world, buffer = played(0, 12, priority=1)
    buffer.draw(1, world.random)
    rows = drawable(buffer)
    held = np.array(numbers(read(buffer, {"rows": rows}).observations))
    buffer.selection.update(rows, (held == held.max()).astype(np.float32))
    assert set(numbers(read(buffer, buffer.draw(20, world.random)).observations)) == {held.max()}
