"""Record a step that is written in PyTorch, and play it through a fixed set of kernels.

A step goes through five stages. CUDA graphs share the first two.

1. Record (`recording`, `operations`, `calls`, `observer`): run the code once, note its ATen
   operations, torch calls and Python code, and undo its effects.
2. Follow (`recorded`, `losses`, `reach`, `guards`, `numbers`): run the guards and the checks, and
   record again.
3. Lower (`lowering`, `rules/`, `writer`): turn each operation into kernel instructions, in the
   memory layout that suits them.
4. Assemble (`schedule`, `assemble`): remove dead code, assign work to threads, and allocate the
   buffers in one arena.
5. Play (`program`, `helpers`, `portable`, `native/`): run the instructions in a single call,
   without torch. If a thread gets no core, another takes over its work.

For an environment, `simulator/` finds its tensors, draws its random numbers ahead, and records each
path through its step. `backends/tape_simulator.py` plays them.

To support another operation, add a function with its name to `rules/`, and a line to
tests/backends/test_rules.py. Most operations need no new kernel.

The kernels are LLVM code, generated with llvmlite. Numba takes about 8 seconds to compile half as
many, and the results of BLAS change when a batch is split.
"""
