"""Make a policy's ONNX model, and see in onnxruntime that it acts as the policy does."""

import json
import logging
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from briskrl.errors import UserError, notify
from briskrl.export.cases import (
    ABSOLUTE_TOLERANCE,
    RELATIVE_TOLERANCE,
    Case,
    broken_case,
    draw_cases,
    stacked,
)
from briskrl.export.description import Origin, describe_policy
from briskrl.export.model import Greedy
from briskrl.export.ports import VALID
from briskrl.extras import require
from briskrl.policy import Policy
from briskrl.spaces.layout import Layout
from briskrl.storage.files import write_atomically, writing

if TYPE_CHECKING:
    from onnx import ModelProto

CASES = 16


def export_onnx(policy: Policy, layout: Layout, stem: Path, origin: Origin) -> Path:
    """Write `<stem>.onnx`, which takes any batch size, and sets of any size."""
    path = stem.with_name(f"{stem.name}.onnx")
    refuse_foreign(path, b"wrappers")
    # The exporter would take equal sizes for one, and a size under 2 for a constant.
    examples = {name: 5 + number for number, name in enumerate(layout.capacities)}
    greedy = Greedy(policy, layout.with_capacities(examples), is_dynamic=True).eval()
    model = checked_model(greedy, draw_cases(greedy, policy, CASES))
    for key, value in describe_policy(layout, origin, is_fixed=False).items():
        model.metadata_props.add(key=key, value=json.dumps(value))
    write_files({path: model.SerializeToString()})
    inputs, outputs = (", ".join(x.name for x in each) for each in (greedy.inputs, greedy.outputs))
    notify(f"wrote {path}: {inputs} -> {outputs}.")
    return path


def refuse_foreign(path: Path, mark: bytes) -> None:
    if path.exists() and mark not in path.read_bytes():
        raise UserError(f"{path} is not an export of briskrl's, and is kept. Move it away.")


def write_files(contents: dict[Path, bytes]) -> None:
    for path, content in contents.items():
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)


def checked_model(greedy: Greedy, cases: list[Case]) -> "ModelProto":
    for module in ("onnx", "onnxscript", "onnxruntime"):
        require(module, "onnx", "mode=export")
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    example = stacked([cases[0].inputs] * (3 if greedy.is_dynamic else 1))
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        try:
            program: Any = torch.onnx.export(
                greedy,
                tuple(map(torch.from_numpy, example.values())),
                input_names=[each.name for each in greedy.inputs],
                output_names=[each.name for each in greedy.outputs],
                dynamic_shapes=(_dynamic_axes(greedy),) if greedy.is_dynamic else None,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            raise UserError(f"PyTorch cannot export this agent: {error.__cause__}") from None
    ClearMetadataAndDocStringPass()(program.model)  # each node notes its source file's path
    model: ModelProto = program.model_proto
    _check(model, greedy, cases)
    return model


def _dynamic_axes(greedy: Greedy) -> tuple[dict[int, object], ...]:
    batch = torch.export.Dim("batch")
    sizes = {name: torch.export.Dim(f"set_{n}") for n, name in enumerate(greedy.layout.capacities)}
    return tuple(
        {0: batch, 1: sizes[port.counts.name]} if port.counts else {0: batch}
        for port in greedy.inputs
    )


def _check(model: "ModelProto", greedy: Greedy, cases: list[Case]) -> None:
    import onnxruntime

    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    batches = [cases] if greedy.is_dynamic else [[each] for each in cases]
    for port in greedy.outputs:
        runs = [session.run([port.name], stacked([x.inputs for x in each])) for each in batches]
        found = np.concatenate([each for (each,) in runs])
        expected = np.stack([each.outputs[port.name] for each in cases])
        is_close = np.isclose(found, expected, RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE)
        # A distribution of the user's may not show its ties, so one case may differ.
        if (~is_close.reshape(len(cases), -1).all(axis=1)).sum() > (len(cases) > 1):
            raise UserError(
                f"In onnxruntime, {port.name} differs from the policy's. Nothing was written."
            )
    if (broken := broken_case(greedy, cases[0])) and session.run([VALID], stacked([broken]))[0]:
        raise UserError("In onnxruntime, a NaN passes for valid. Nothing was written.")
