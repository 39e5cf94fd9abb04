"""Entry points in CPython's own calling convention, through its stable C interface.

A call through ctypes takes 0.7 microseconds, which is half of a small actor's step.
"""

from llvmlite import ir

from briskrl.backends.tape.native.codegen import (
    INT64,
    Value,
    call,
    function,
    give,
    load,
    loop,
    when,
)

C_INTERFACE = ["PyLong_AsLongLong", "PyLong_FromLongLong", "Py_DecRef", "PyErr_Clear"]
C_INTERFACE += ["PyEval_SaveThread", "PyEval_RestoreThread"]
C_INTERFACE += ["PyObject_GetItem", "PyObject_GetAttr", "PyObject_Size"]
ITEM, ATTRIBUTE, LENGTH = range(3)  # what a row of `check` reads


def _python(name: str, *arguments: Value) -> Value:
    assert name in C_INTERFACE
    return call(name, INT64, *arguments)


def define_bridge(module: ir.Module) -> None:
    for name in ("play", "alternate", "serve"):  # other Python threads run meanwhile
        with function(module, f"{name}_from_python", 2) as boxed:
            numbers = [_python("PyLong_AsLongLong", each) for each in boxed]
            thread = _python("PyEval_SaveThread")
            result = call(name, INT64, *numbers)
            _python("PyEval_RestoreThread", thread)
            give(_python("PyLong_FromLongLong", result))

    # Rows of four: what to read, an object, a key, and the object or the length that is expected.
    # It returns how many there are before the first that differs.
    with function(module, "check_from_python", 2) as boxed:
        table, count = (_python("PyLong_AsLongLong", each) for each in boxed)
        for number in loop(0, count):
            kind, owner, key, expected = (load(table + 32 * number + 8 * n) for n in range(4))

            def stop_unless(
                found: Value, expected: Value = expected, number: Value = number
            ) -> None:
                with when(found.differs(expected)):
                    _python("PyErr_Clear")
                    give(_python("PyLong_FromLongLong", number))

            for wanted, getter in ((ITEM, "PyObject_GetItem"), (ATTRIBUTE, "PyObject_GetAttr")):
                with when(kind.equals(wanted)):
                    found = _python(getter, owner, key)
                    _python("Py_DecRef", found)
                    stop_unless(found)
            with when(kind.equals(LENGTH)):
                stop_unless(_python("PyObject_Size", owner))
        give(_python("PyLong_FromLongLong", count))
