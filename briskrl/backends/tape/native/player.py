"""The loop that plays instructions, and how threads share them.

A table is a header of `HEADER` integers and then tasks of `TASK` integers, a cache line each. A
task is a stretch of instructions that one thread should do, once some others are done. Whichever
thread needs a task and finds it unclaimed does it, with the same bits. So a helper that sleeps,
or has no core, delays nothing.
"""

import os

from llvmlite import ir

from briskrl.backends.tape.native.codegen import (
    FLOAT,
    INT32,
    INT64,
    Value,
    Variable,
    builder,
    call,
    call_address,
    function,
    give,
    integer,
    load,
    loop,
    pointer,
    repeat_while,
    store,
    when,
)

HEADER = TASK = 8
# The header. A board is shared by all tables: see `serve`.
ROUND, HAS_FAILED, TASKS, STEP_ADDRESS, BOARD = range(5)
# A task. Its state is 2 * round once claimed, and one more when done.
STATE, THREAD, FIRST, END, FIRST_NEED, END_OF_NEEDS = range(6)
TABLE, IS_WANTED = range(2)  # a board
_PATIENCE = 5000  # looks at the board before a helper sleeps, if it was never told to


def _read(record: Value, field: int) -> Value:
    return Value(builder().load_atomic(pointer(record + 8 * field, INT64), "acquire", 8))


def _write(record: Value, field: int, value: Value) -> None:
    builder().store_atomic(value.raw, pointer(record + 8 * field, INT64), "release", 8)


def _give_way() -> None:
    call("SwitchToThread" if os.name == "nt" else "sched_yield", INT32)


def _wait_while_below(task: Value, state: Value) -> None:
    looks = Variable(integer(0))
    with repeat_while(lambda: _read(task, STATE) < state):
        looks.set(looks.get() + 1)
        with when((looks.get() & 0x3FFF).equals(0)):
            _give_way()


def define_player(module: ir.Module) -> None:
    with function(module, "finish", 3) as (table, task, turn):
        before = _read(task, STATE)
        with when(before < 2 * turn):
            for need in loop(load(task + 8 * FIRST_NEED), load(task + 8 * END_OF_NEEDS), 8):
                call("finish", INT64, table, load(need), turn)
            claim = pointer(task + 8 * STATE, INT64), before.raw, (2 * turn).raw
            with when(Value(builder().extract_value(builder().cmpxchg(*claim, "seq_cst"), 1))):
                at, end = Variable(load(task + 8 * FIRST)), load(task + 8 * END)
                with repeat_while(lambda: at.get() < end):
                    for repeat in loop(0, load(at.get() + 16)):
                        with when(call_address(load(at.get()), at.get(), repeat).differs(0)):
                            _write(table, HAS_FAILED, integer(1))
                            _write(task, STATE, 2 * turn + 1)
                            give(0)
                    at.set(at.get() + load(at.get() + 8))
                _write(task, STATE, 2 * turn + 1)
        _wait_while_below(task, 2 * turn + 1)

    def finish_tasks(table: Value, turn: Value, thread: Value | None) -> None:
        for number in loop(0, load(table + 8 * TASKS)):
            task = table + 8 * (HEADER + TASK * number)
            with when(load(task + 8 * THREAD).equals(thread) if thread else turn > 0):
                call("finish", INT64, table, task, turn)

    with function(module, "play", 2) as (table, step):
        store(load(table + 8 * STEP_ADDRESS), step.convert("sitofp", FLOAT))
        turn, board = _read(table, ROUND) + 1, load(table + 8 * BOARD)
        _write(table, HAS_FAILED, integer(0))
        _write(table, ROUND, turn)
        with when(board.differs(0)):
            _write(board, TABLE, table)
            finish_tasks(table, turn, integer(0))
        finish_tasks(table, turn, None)
        give(_read(table, HAS_FAILED))

    # It takes two tables and an end. It returns the first step at which either fails, or the end.
    with function(module, "alternate", 2) as (record, first):
        end = load(record + 16)
        for step in loop(first, end):
            for place in (0, 8):
                with when(call("play", INT64, load(record + place), step).differs(0)):
                    give(step)
        give(end)

    with function(module, "serve", 2) as (board, thread):
        last_table, last_turn, looks = (Variable(integer(0)) for _ in range(3))
        with repeat_while(lambda: _read(board, IS_WANTED).differs(0) & (looks.get() < _PATIENCE)):
            looks.set(looks.get() + 1)
            for _ in loop(0, 256):
                table = _read(board, TABLE)
                turn = _read(table, ROUND)
                with when(table.differs(last_table.get()) | turn.differs(last_turn.get())):
                    finish_tasks(table, turn, thread)
                    last_table.set(table)
                    last_turn.set(turn)
                    looks.set(integer(0))
            _give_way()
