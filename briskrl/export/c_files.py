"""Write a policy as C99. emx-onnx-cgen translates its ONNX model, and templates add the rest."""

import json
import re
import shutil
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from briskrl.errors import UserError, notify
from briskrl.export.cases import (
    ABSOLUTE_TOLERANCE,
    RELATIVE_TOLERANCE,
    Arrays,
    broken_case,
    draw_cases,
)
from briskrl.export.description import Origin, describe_policy
from briskrl.export.model import Greedy
from briskrl.export.onnx_file import CASES, checked_model, refuse_foreign, write_files
from briskrl.export.ports import EPISODE_START, NEXT_STATE, STATE, VALID, Port
from briskrl.extras import require
from briskrl.policy import Policy
from briskrl.spaces.layout import Layout
from briskrl.spaces.tree import choices, is_text

if TYPE_CHECKING:
    from onnx import ModelProto

_MARK = "Exported by briskrl"
_TEMPLATES = {"policy.h": ".h", "policy.c": ".c", "policy_test.c": "_test.c"}
_TYPES = {"float32": "float", "int64": "int64_t", "uint8": "uint8_t", "bool": "bool"}
_MOST_BOUNDS = 1024
_MOST_TEST_NUMBERS = 100_000  # in all cases' inputs, unless two cases have more


class Member(NamedTuple):
    """A port, as a member of a C struct. `bounds` are initialisers, by LOW and HIGH."""

    name: str
    port: Port
    bounds: dict[str, str]

    @property
    def type(self) -> str:
        return _TYPES[self.port.dtype]

    @property
    def axes(self) -> str:
        return "".join(f"[{size}]" for size in self.port.shape)


def export_c(policy: Policy, layout: Layout, stem: Path, origin: Origin) -> Path:
    """Write `<stem>.c`, its header and its test. A set has the room that `layout` gives it."""
    require("emx_onnx_cgen", "c", "export_format=c")
    import jinja2

    prefix = identifier(stem.name)
    paths = {name: stem.with_name(prefix + ending) for name, ending in _TEMPLATES.items()}
    for path in paths.values():
        refuse_foreign(path, _MARK.encode())
    greedy = Greedy(policy, layout, is_dynamic=False).eval()
    cases = draw_cases(greedy, policy, CASES)
    network = _translate(checked_model(greedy, cases))

    inputs = _members([x for x in greedy.inputs if x.name not in (STATE, EPISODE_START)])
    outputs = _members([x for x in greedy.outputs if x.name not in (NEXT_STATE, VALID)])
    size = sum(each.size for each in cases[0].inputs.values())
    broken = broken_case(greedy, cases[0])
    facts = {
        "mark": _MARK,
        "name": prefix,
        "origin": origin,
        "description": describe_policy(layout, origin, is_fixed=True),
        "capacities": _unique({x.counts.name: x.shape[0] for x in greedy.inputs if x.counts}),
        "inputs": inputs,
        "outputs": outputs,
        "state_size": greedy.state_size,
        "network": network,
        "cases": [
            _literals(x.inputs | x.outputs) for x in cases[: max(2, _MOST_TEST_NUMBERS // size)]
        ],
        "broken": broken and _literals(broken),
        "tolerances": (RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE),
    }
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"string": c_string, "comment": c_comment}
    contents = {
        path: templates.get_template(f"{name}.jinja").render(facts).encode()
        for name, path in paths.items()
    }
    result = _run_test({path.name: content for path, content in contents.items()})
    write_files(contents)
    notify(f"wrote {paths['policy.c']}, {prefix}.h and {prefix}_test.c. {result}")
    return paths["policy.c"]


def _translate(model: "ModelProto") -> str:
    """Return C that defines the function `network`, and no name that another file could see."""
    from emx_onnx_cgen import CodegenError, ShapeInferenceError, UnsupportedOpError
    from emx_onnx_cgen.compiler import Compiler, CompilerOptions

    _number_tensors(model)
    # With no thresholds, it puts no weights in a file, and no buffers on the heap.
    options = CompilerOptions(
        model_name="network", large_weight_threshold=0, large_temp_threshold_bytes=0
    )
    try:
        source: str = Compiler(options).compile(model)
    except (CodegenError, ShapeInferenceError, UnsupportedOpError) as error:
        raise UserError(f"This agent cannot be written as C: {error}. ONNX may serve.") from None
    if re.search(r"\b[cm]alloc\(", source):
        raise UserError("This agent cannot be written as C without a heap. ONNX may serve.")
    functions, signature, body = source.rpartition("\nvoid network(")
    source = functions + signature + _with_shared_buffers(body)
    source = re.sub(r"^extern const .*\n", "", source, flags=re.MULTILINE)
    source = re.sub(r"^_Bool network_load\(.*?^}\n", "", source, flags=re.MULTILINE | re.DOTALL)
    return re.sub(r"^(const EMX_UNUSED |void network\()", r"static \1", source, flags=re.MULTILINE)


def _with_shared_buffers(body: str) -> str:
    """Make the function's buffers static, and let those of one type that are free be used again."""
    declaration = re.compile(r"^    (\w+) (tmp\d+\w*)(\S*);\n", re.MULTILINE)
    types = {name: (kind, axes) for kind, name, axes in declaration.findall(body)}
    signature, *calls = declaration.sub("", body).splitlines(keepends=True)
    uses = [[name for name in re.findall(r"\w+", call) if name in types] for call in calls]
    last_use = {name: number for number, names in enumerate(uses) for name in names}
    shared: dict[str, str] = {}  # by the name of each, that of the one whose memory it takes
    free: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for number, names in enumerate(uses):
        for name in (name for name in names if name not in shared):
            shared[name] = free[types[name]].pop() if free[types[name]] else name
        for name in (name for name in dict.fromkeys(names) if last_use[name] == number):
            free[types[name]].append(shared[name])
    buffers = (
        f"    static {types[x][0]} {x}{types[x][1]};\n" for x in dict.fromkeys(shared.values())
    )
    rest = re.sub(r"\w+", lambda word: shared.get(word[0], word[0]), "".join(calls))
    return signature + "".join(buffers) + rest


def _number_tensors(model: "ModelProto") -> None:
    """The keys of a space may hold any text, and the generator would copy that into the C."""
    graph = model.graph
    ports = [*graph.input, *graph.output]
    names = {each.name: f"port{number}" for number, each in enumerate(ports)}
    for each in (*ports, *graph.value_info):
        each.name = names.get(each.name, each.name)
    for node in graph.node:
        for tensors in (node.input, node.output):
            tensors[:] = [names.get(each, each) for each in tensors]


def _run_test(files: dict[str, bytes]) -> str:
    """Return a sentence on the test. Raise if it fails."""
    if (compiler := next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None)) is None:
        return "There is no C compiler here, so the test has not been run."
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        sources = [name for name in files if name.endswith(".c")]
        program = str(Path(folder, "test"))
        for command in ([compiler, "-std=c99", "-O1", *sources, "-lm", "-o", program], [program]):
            ran = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
            if ran.returncode:
                output = (ran.stdout + ran.stderr)[-2000:]
                raise UserError(f"The C fails its test. Nothing was written.\n{output}")
    return f"Its test: {ran.stdout.strip()}"


def identifier(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")


def _unique(by_name: dict[str, Any]) -> dict[str, Any]:
    """Return it by identifiers, which differ also as macros."""
    found: dict[str, Any] = {}
    for text, value in by_name.items():
        name = identifier(text)
        while name.upper() in map(str.upper, found):
            name += "_"
        found[name] = value
    return found


def _members(ports: list[Port]) -> list[Member]:
    named = _unique({each.name: each for each in ports})
    return [Member(name, port, _bounds(port)) for name, port in named.items()]


def _bounds(port: Port) -> dict[str, str]:
    """Return them flat. For a set they are one element's, and for an image a single pair."""
    if port.space is None or is_text(port.space):
        return {}
    if found := choices(port.space):
        low, high = found[1], found[1] + found[0] - 1
    else:
        zeros = np.zeros(port.space.shape or ())  # a MultiBinary has no such attributes
        low, high = getattr(port.space, "low", zeros), getattr(port.space, "high", zeros + 1)
    if low.size > _MOST_BOUNDS:
        low, high = low.min(keepdims=True), high.max(keepdims=True)
    with np.errstate(over="ignore"):
        return _literals(
            {k: x.astype(port.dtype).ravel() for k, x in (("LOW", low), ("HIGH", high))}
        )


def _literals(arrays: Arrays) -> dict[str, str]:
    return {name: _literal(each) for name, each in arrays.items()}


def _literal(array: np.ndarray) -> str:
    if array.ndim:
        return "{" + ", ".join(_literal(np.asarray(each)) for each in array) + "}"
    if array.dtype.kind != "f":
        return str(int(array))
    text = str(array[()])  # the fewest digits that give the same float32
    return {"nan": "NAN", "inf": "INFINITY", "-inf": "-INFINITY"}.get(text, f"{text}f")


def c_string(text: object) -> str:
    """Octal escapes end after three digits, and leave no quote or trigraph."""
    safe = re.compile(r"[A-Za-z0-9 _.,:/()=+-]")
    return (
        '"'
        + "".join(chr(x) if safe.match(chr(x)) else f"\\{x:03o}" for x in str(text).encode())
        + '"'
    )


def c_comment(value: object) -> str:
    """Return it as JSON on one line, which can neither end a comment nor hold a trigraph."""
    return re.sub(r"[*?]", lambda found: f"\\u{ord(found[0]):04x}", json.dumps(value))
