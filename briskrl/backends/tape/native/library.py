"""Compile the kernels for this CPU, once, and keep their machine code on disk."""

import ctypes
import hashlib
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
import numpy as np
from llvmlite import binding, ir

from briskrl.backends.tape.native import bridge
from briskrl.errors import notify

_FOLDER = Path(__file__).parent
_CHECKSUM = hashlib.sha256().digest_size
_lock = threading.Lock()


def cache_folders() -> list[Path]:
    """Return where the machine code may be kept, in order of preference."""
    if chosen := os.environ.get("BRISKRL_CACHE_DIR"):
        return [Path(chosen)]
    users = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [_FOLDER / "__pycache__", Path(users, "briskrl")]


def _compile(machine: binding.TargetMachine) -> bytes:
    from briskrl.backends.tape.native import codegen, kernels, optimizers, player, product
    from briskrl.backends.tape.native.instruction import Instruction

    notify("compiling the fused kernels. Later runs reuse them.")
    started, module = time.perf_counter(), ir.Module()
    others = product.product, optimizers.adam, optimizers.rmsprop, optimizers.sgd
    named = kernels.KERNELS | {each.__name__: each for each in others}
    player.define_player(module)
    bridge.define_bridge(module)
    for name, kernel in named.items():
        with codegen.function(module, f"kernel_{name}", 2) as arguments:
            kernel(Instruction(*arguments))
    parsed, passes = binding.parse_assembly(str(module)), binding.ModulePassManager()
    parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(parsed, binding.PassBuilder(machine, binding.PipelineTuningOptions()))
    code: bytes = machine.emit_object(parsed)
    notify(f"compiled {len(named)} kernels in {time.perf_counter() - started:.1f} s.")
    return code


def _machine_code(machine: binding.TargetMachine, cpu: str) -> bytes:
    """A cache that is damaged, or cannot be written, costs time and never the run."""
    sources = b"".join(path.read_bytes() for path in sorted(_FOLDER.glob("*.py")))
    digest = hashlib.sha256(sources + f"{cpu} {llvmlite.__version__}".encode()).hexdigest()
    paths = [folder / f"kernels-{digest[:16]}.bin" for folder in cache_folders()]
    for path in paths:
        with suppress(OSError):
            saved = path.read_bytes()
            if hashlib.sha256(saved[_CHECKSUM:]).digest() == saved[:_CHECKSUM]:
                return saved[_CHECKSUM:]
    code = _compile(machine)
    for path in paths:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(hashlib.sha256(code).digest() + code)
            break
    return code


@cache
def _engine() -> binding.ExecutionEngine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    cpu, features = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    target = binding.Target.from_triple(binding.get_process_triple())
    machine = target.create_target_machine(cpu, features, jit=True)
    code = _machine_code(machine, f"{machine.triple} {cpu} {features}")
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    for name in bridge.C_INTERFACE:
        binding.add_symbol(name, ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value)
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


@cache
def address_of(name: str) -> int:
    with _lock:
        address: int = _engine().get_function_address(name)
    assert address, name
    return address


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("code", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def _definition(name: str) -> _MethodDefinition:
    """Functions point to it, so it must stay. `cache` would drop one of two threads' own."""
    if name not in _definitions:
        takes_one_argument, code = 8, address_of(f"{name}_from_python")  # METH_O
        _definitions.setdefault(name, _MethodDefinition(name.encode(), code, takes_one_argument))
    return _definitions[name]


_definitions: dict[str, _MethodDefinition] = {}
_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


def entry_point(name: str, table: np.ndarray) -> Callable[[int], int]:
    """Return one of bridge.py's functions for a table, which the caller must keep alive."""
    made: Callable[[int], int] = _new_function(
        ctypes.addressof(_definition(name)), table.ctypes.data, None
    )
    return made
