import copy
import io

import numpy as np
import pytest
import torch

from briskrl.storage.checkpoints import pack, unpack
from briskrl.storage.chunks import BUFFER, Chunk, ChunkFolder, DamagedChunk, find_damage
from tests.replay.reference import (
    World,
    build,
    check_sequences,
    check_transitions,
    read,
    seeds,
    whole_sequences,
)
from tests.replay.test_hindsight import check_relabelled

KINDS = {
    "uniform": {"n_step": 3},
    "prioritised": {"priority": 0.6},
    "hindsight": {"goals": 4, "priority": 0.6},
    "sequences": {"sequences": (1, 3, 2), "n_step": 2, "priority": 0.9},
    "stacks": {"n_step": 2, "priority": 0.6},
}


class MemoryFolder:
    """As a `ChunkFolder`, without waiting for a disk."""

    def __init__(self):
        self.files, self.slots_written = {}, 0

    def write(self, chunk):
        if not chunk.is_written:
            self.files[chunk.name], chunk.content = chunk.content, None
            self.slots_written += self.slots([chunk.name])

    def read(self, names):
        return [(Chunk(name), dict(np.load(io.BytesIO(self.files[name])))) for name in names]

    def slots(self, names):
        return sum(len(np.load(io.BytesIO(self.files[name]))["rewards"]) for name in names)


def save(buffer, folder):
    chunks, state = buffer.chunks(), pack(buffer.state_dict())
    for chunk in chunks:
        folder.write(chunk)
    return state, [chunk.name for chunk in chunks]


def loaded(fresh, folder, state, names):
    fresh.load(unpack(state), folder.read(names))
    return fresh


def assert_same(first, second):
    if isinstance(first, dict):
        assert first.keys() == second.keys()
        first, second = tuple(first.values()), tuple(second.values())
    if isinstance(first, tuple):
        for pair in zip(first, second, strict=True):
            assert_same(*pair)
    elif isinstance(first, np.ndarray | torch.Tensor):
        assert np.asarray(first).tobytes() == np.asarray(second).tobytes()
    else:
        assert first == second


def learn_alike(buffers, random):
    assert len({(buffer.size, buffer.frames) for buffer in buffers}) == 1
    if not buffers[0].size:
        return
    errors, results = random.exponential(2, 16).astype(np.float32), []
    for buffer in buffers:
        drawn = buffer.draw(16, generator := copy.deepcopy(random))
        results.append((drawn, read(buffer, drawn), generator.random()))
        buffer.selection.update(drawn["rows"], errors)
    for result in results[1:]:
        assert_same(results[0], result)


def world_of(kind, seed, **fixed):
    return World.at_random(seed, padding="any" if kind == "stacks" else None, **fixed)


@pytest.mark.parametrize("kind", KINDS)
def test_a_loaded_buffer_goes_on_as_the_one_that_was_saved_bit_for_bit(kind):
    for seed in seeds(2):
        world, folder = world_of(kind, seed, num_envs=1 + seed % 2 * 2), MemoryFolder()
        random, length = world.random, int(world.random.integers(32, 50))
        buffers = [build(world, length, **KINDS[kind])]
        for turn in range(24):
            # The newest is saved, so that a resumed run is itself resumed.
            if turn % 8 == seed % 8:
                fresh = build(world, length, **KINDS[kind])
                buffers = [buffers[0], loaded(fresh, folder, *save(buffers[-1], folder))]
            elif (chance := random.random()) < 0.15:
                save(buffers[-1], folder)
            elif chance < 0.4:
                buffers[-1].chunks()  # a snapshot, which is never written
            if random.random() < 0.7:
                learn_alike(buffers, random)
            world.feed(*buffers)
            if random.random() < 0.5:
                learn_alike(buffers, random)


def test_a_snapshot_that_is_written_later_holds_the_buffer_as_it_was(tmp_path):
    world, folder = World(0, 2), ChunkFolder(tmp_path, 0)
    buffer, twin = build(world, 40, priority=0.6), build(world, 40, priority=0.6)
    world.feed(buffer, twin, steps=6)
    chunks, state = buffer.chunks(), pack(buffer.state_dict())
    world.feed(buffer, steps=50)
    buffer.chunks()
    for chunk in chunks:
        folder.write(chunk)
    fresh = loaded(build(world, 40, priority=0.6), folder, state, [each.name for each in chunks])
    learn_alike([twin, fresh], world.random)


def test_each_slot_is_written_once_and_little_more_than_the_ring_is_listed():
    for seed in seeds(2):
        world, folder = World(seed, 1 + seed % 3), MemoryFolder()
        buffer = build(world, 64)
        for turn in range(40):
            world.feed(buffer, steps=5)
            if world.random.random() < 0.5:
                buffer.chunks()
            if turn % 3 == 0:
                state, names = save(buffer, folder)
                new = sum(len(world.slots(env)) - 1 for env in range(world.num_envs))
                assert folder.slots_written == new
            if turn == 21:
                buffer = loaded(build(world, 64), folder, state, names)
        assert folder.slots(names) < 1.4 * buffer.ring.shape.capacity
        assert save(buffer, folder)[1] == names
        assert folder.slots_written == new


def test_an_environment_that_has_stalled_keeps_only_its_own_chunks_listed():
    world, folder = World(0, 2, shares=[0.5, 0.5]), MemoryFolder()
    buffer = build(world, 32)
    for turn in range(30):
        world.feed(buffer, steps=4)
        state, names = save(buffer, folder)
        if turn == 3:
            world.shares = [1, 0]
    assert folder.slots(names) < 1.5 * buffer.ring.shape.capacity
    fresh = loaded(build(world, 32), folder, state, names)
    assert check_transitions(world, fresh) == world.held_steps(32)


def check(world, buffer):
    """Return what is drawable, all of which is right, and what an unbroken run would hold."""
    shape = buffer.ring.shape
    if buffer.size:
        drawn = buffer.draw(32, world.random)
        assert buffer.ring.is_drawable[drawn["rows"]].all()
        if buffer.hindsight:
            check_relabelled(world, read(buffer, drawn))
    if shape.stride:
        return set(check_sequences(world, buffer)), set(whole_sequences(world, shape))
    return set(check_transitions(world, buffer)), set(world.held_steps(shape.length))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("length", [25, 150], ids=["smaller", "larger"])
def test_a_ring_of_another_size_keeps_what_fits_and_gives_only_right_samples(kind, length):
    for seed in seeds(2):
        # One environment may go round between two saves, while another has hardly moved.
        uneven = {} if seed % 2 else {"num_envs": 2, "shares": [0.85, 0.15]}
        world, folder = world_of(kind, seed, **uneven), MemoryFolder()
        old = build(world, 32, **KINDS[kind])
        for _ in range(3):
            for _ in range(world.random.integers(1, 9)):
                world.feed(old, steps=5)
            before, _ = check(world, old)
            saved = save(old, folder)
        buffer = loaded(build(world, length, **KINDS[kind]), folder, *saved)
        for turn in range(4):
            held, fitting = check(world, buffer)
            assert before & fitting <= held <= fitting
            if turn == 1:
                fresh = build(world, length, **KINDS[kind])
                learn_alike([buffer, loaded(fresh, folder, *save(buffer, folder))], world.random)
            world.feed(buffer, steps=7)
            before = held | (check(world, buffer)[1] - fitting)


@pytest.fixture
def on_disk(tmp_path):
    world, folder = World(0, 1, ends=0), ChunkFolder(tmp_path, 0)
    buffer = build(world, 64)
    world.feed(buffer, steps=10)
    return world, folder, *save(buffer, folder)


@pytest.mark.parametrize("harm", ["changed", "cut short", "missing"])
def test_a_chunk_that_is_damaged_or_missing_is_named(on_disk, tmp_path, harm):
    world, folder, state, names = on_disk
    checkpoint = {BUFFER: {"chunks": names}, "ranks": []}
    assert find_damage(tmp_path, checkpoint) is None
    path = folder.path / names[1]
    content = bytearray(path.read_bytes())
    content[200] ^= 1
    if harm == "missing":
        path.unlink()
    else:
        path.write_bytes(content if harm == "changed" else path.read_bytes()[:-1])
    message = f"{path} cannot be read" if harm == "missing" else f"{path} is damaged"
    assert message in find_damage(tmp_path, checkpoint)
    with pytest.raises(DamagedChunk) as caught:
        loaded(build(world, 64), folder, state, names)
    assert message in str(caught.value)


def test_only_the_chunks_that_are_not_listed_are_removed(on_disk):
    _, folder, _, names = on_disk
    for name in "notes.txt", ".unfinished.npz.partial":
        (folder.path / name).touch()
    folder.remove_all_but(names[1:])
    assert {path.name for path in folder.path.iterdir()} == {*names[1:], "notes.txt"}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["uniform", "prioritised", "hindsight", "stacks"])
def test_without_a_chunk_every_step_that_is_left_is_right(kind):
    own = KINDS[kind] | {"n_step": 1}
    for seed in seeds(4):
        world, folder = world_of(kind, seed), MemoryFolder()
        buffer = build(world, 200, **own)
        while buffer.ring.heads.min() < 100 + 50 * (seed % 4):
            world.feed(buffer)
            learn_alike([buffer], world.random)
        before, (state, names) = check_transitions(world, buffer), save(buffer, folder)
        lost = names.pop(-1 if seed % 2 else world.random.integers(len(names)))
        buffer = build(world, 200, **own)
        buffer.load(unpack(state), folder.read(names), has_gaps=True)
        left = check_transitions(world, buffer)
        at_the_edges = world.num_envs * (1 + world.history)
        assert len(before) - folder.slots([lost]) - at_the_edges <= len(left) <= len(before)
        for _ in range(3):
            assert buffer.ring.is_drawable[buffer.draw(500, world.random)["rows"]].all()
            world.feed(buffer)
            buffer = loaded(build(world, 200, **own), folder, *save(buffer, folder))
            check_transitions(world, buffer)
