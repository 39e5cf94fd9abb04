"""Find the parsed source of a function or class, and tell the user's code from libraries."""

import ast
import inspect
import linecache
import re
import sys
import sysconfig
from collections.abc import Iterator
from functools import cached_property, lru_cache, partial
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

# An upgrade of one of these is no change of the user's method, wherever it is installed.
STOCK = {"briskrl", "torch", "numpy", "gymnasium", "gym", "stable_baselines3", "pettingzoo"}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_NOT_CODE = {"annotation", "returns", "type_comment", "kind", "ctx"}
_MUTATORS = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault"}
_MUTATORS |= {"pop", "popleft", "remove", "clear"}
_CACHED: Any = type(lru_cache(print))
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


class Source(NamedTuple):
    module: ast.Module
    node: ast.AST


# A definition keeps the source that it was first seen with, though its file is edited meanwhile.
_sources: WeakKeyDictionary[object, Source | None] = WeakKeyDictionary()


def name_of(value: object) -> str:
    """Return the name of a class or function, or of an object's class."""
    while isinstance(value, partial):
        value = value.func
    return str(getattr(value, "__name__", type(value).__name__))


def package_of(value: object) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


def is_built_in(value: object) -> bool:
    """Whether a class or function, or an object's class, is briskrl's."""
    return package_of(value) == "briskrl"


def is_installed(file: str | None) -> bool:
    is_package = re.search(r"[/\\](site|dist)-packages[/\\]", file or "")
    return bool(is_package or (file and file.startswith(_STANDARD_LIBRARY)))


def is_library(value: object) -> bool:
    """Whether a class or function is briskrl's, Python's, or an installed package's."""
    module = str(getattr(value, "__module__", ""))
    if isinstance(value, FunctionType) and module == "builtins":  # made by `exec`
        return False
    file = getattr(sys.modules.get(module), "__file__", None)
    return package_of(value) in STOCK or module in sys.builtin_module_names or is_installed(file)


def parse_file(file: str) -> ast.Module:
    """Return an empty module if there is no source. A notebook's cells count as files."""
    linecache.checkcache(file)
    return _parse("".join(linecache.getlines(file)))


@lru_cache(64)
def _parse(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except SyntaxError:  # it is being edited
        return ast.parse("")


@lru_cache(64)
def _definitions_in(module: ast.Module) -> list[ast.AST]:
    return [node for node in ast.walk(module) if isinstance(node, _SCOPES)]


def source_of(definition: type | FunctionType) -> Source | None:
    if definition not in _sources:
        if isinstance(definition, type):
            _sources[definition] = _find_class(definition)
        else:
            _sources[definition] = _find(definition.__code__)
    return _sources[definition]


def _find(code: CodeType) -> Source | None:
    module = parse_file(code.co_filename)
    places = [
        (a, c) for a, b, c, d in code.co_positions() if a and c is not None and (a, c) != (b, d)
    ]
    found: list[ast.AST] = []
    for node in _definitions_in(module):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == code.co_name:
            if min(each.lineno for each in (node, *node.decorator_list)) == code.co_firstlineno:
                found.append(node)
        elif isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno:
            start, end = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
            if code.co_name == "<lambda>" and all(start <= each <= end for each in places):
                found.append(node)
    return Source(module, found[-1]) if found else None


def _find_class(kind: type) -> Source | None:
    methods = [each.__code__ for each in functions_of(kind) if kind.__name__ in each.__qualname__]
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    module = parse_file(methods[0].co_filename if methods else file)
    for node in _definitions_in(module):
        if isinstance(node, ast.ClassDef) and node.name == kind.__name__:
            lines = range(node.lineno, (node.end_lineno or 0) + 1)
            if not methods or methods[0].co_firstlineno in lines:
                return Source(module, node)
    return None


def as_function(member: object) -> FunctionType | None:
    """Return the plain function behind a method, a property or a decorated function."""
    if isinstance(member, MethodType | classmethod | staticmethod):
        member = member.__func__
    elif isinstance(member, property | cached_property):
        member = member.fget if isinstance(member, property) else member.func
    if isinstance(member, FunctionType | _CACHED):
        member = inspect.unwrap(member)
    return member if isinstance(member, FunctionType) else None


def functions_of(kind: type) -> list[FunctionType]:
    """Return the methods that a class defines itself, without generated ones."""
    members = [each for name, each in vars(kind).items() if not name.startswith("__annotate")]
    functions = filter(None, map(as_function, members))
    return [
        each for each in functions if each.__module__ == kind.__module__ or not is_library(each)
    ]


def names_in(code: CodeType) -> set[str]:
    """Return the globals and attributes that it names, also in nested functions."""
    nested = (names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*nested)


def _fields(node: ast.AST) -> Iterator[tuple[str, object]]:
    for name, value in ast.iter_fields(node):
        if isinstance(value, list):
            value = [each for each in value if not _is_docstring(each)]
        if name not in _NOT_CODE and (value or isinstance(node, ast.Constant)):
            yield name, value


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def dump(node: object) -> str:
    """As `ast.dump`, without docstrings, annotations, or the empty fields that Pythons add."""
    if isinstance(node, ast.AST):
        return f"{type(node).__name__}({','.join(f'{k}={dump(x)}' for k, x in _fields(node))})"
    return f"[{','.join(map(dump, node))}]" if isinstance(node, list) else repr(node)


def walk(node: object, enters_scopes: bool = True) -> Iterator[ast.AST]:
    """Yield the nodes that `dump` shows, in order."""
    if isinstance(node, list):
        for each in node:
            yield from walk(each, enters_scopes)
    elif isinstance(node, ast.AST):
        yield node
        if enters_scopes or not isinstance(node, _SCOPES):
            yield from walk([value for _, value in _fields(node)], enters_scopes)


def mutated(nodes: Iterator[ast.AST], owner: str = "") -> list[str]:
    """List the names that are assigned or changed in place, once for each time.

    Args:
        owner: a variable such as `self`, whose attributes are listed instead, as `.seen`.
    """
    targets: list[ast.AST] = []
    for node in nodes:
        if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            targets.append(node)
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) in _MUTATORS:
            targets.append(node.func)
    names = []
    for target in targets:
        while isinstance(target, ast.Subscript | ast.Attribute):
            if isinstance(target, ast.Attribute) and getattr(target.value, "id", None) == owner:
                break
            target = target.value
        names.append(
            f".{target.attr}" if isinstance(target, ast.Attribute) else ast.unparse(target)
        )
    return names
