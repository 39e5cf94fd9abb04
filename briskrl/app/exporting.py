"""`mode=export`: write the policy at `load_path` in `log_dir`, or without one beside its file."""

import math
from pathlib import Path
from urllib.parse import quote

from briskrl.app.modes import rebuild_policy
from briskrl.app.routing import Router
from briskrl.errors import notify
from briskrl.export.c_files import export_c, identifier
from briskrl.export.description import Origin
from briskrl.export.onnx_file import export_onnx
from briskrl.games.policy import GamePolicy
from briskrl.spaces.layout import Layout
from briskrl.spaces.sets import MaxEntities, given_limits
from briskrl.state import State
from briskrl.storage.checkpoints import digest_of
from briskrl.storage.folder import CHECKPOINT, Summary, read_run_id, read_summary


def export_saved(router: Router) -> Summary:
    config = router.config
    file, state = router.checkpoints.find_source(config)
    folder, is_c = config["log_dir"] or file.parent, config["export_format"] == "c"
    notify(f"exporting {file}, from {state['frames']:,} frames.")
    policy, origin = rebuild_policy(router, state), _origin(file, state)
    policies = policy.policies if isinstance(policy, GamePolicy) else {"": policy}
    stems = {name: f"policy_{quote(name, safe='')}" for name in policies}
    if is_c and len({identifier(each).upper() for each in stems.values()}) < len(stems):
        stems = {name: f"policy_{number}" for number, name in enumerate(policies)}
    for name, each in reversed(policies.items()):
        layout = _with_limits(each.agent.layout, config["max_entities"])
        stem = folder / (stems[name] if len(policies) > 1 else "policy")
        path = (export_c if is_c else export_onnx)(each, layout, stem, origin)
    ended = read_summary(file.parent)
    if ended.get("policy", CHECKPOINT) == file.name and "broken_limits" in ended:
        notify(f"this policy does not meet its limits: {ended['broken_limits']}.")
    if origin.wrappers:
        notify(
            f"the policy was trained under {', '.join(origin.wrappers)}, and these are not inside"
            " the model. Apply them to its observations and actions yourself."
        )
    return {"status": "finished", "path": str(path), "log_dir": str(folder)}


def _with_limits(layout: Layout, max_entities: MaxEntities) -> Layout:
    """Unless they are given, a graph's edges keep their proportion to its nodes."""
    capacities = given_limits(max_entities, layout.observations.sets)
    for graph in layout.observations.structures:
        nodes = capacities.get(graph.elements.name)
        if graph.edges and nodes:
            edges = math.ceil(graph.edges.capacity * nodes / graph.elements.capacity)
            capacities.setdefault(graph.edges.name, edges)
    return layout.with_capacities(capacities)


def _origin(file: Path, state: State) -> Origin:
    record, settings = state["provenance"], state["settings"]
    return Origin(
        run=read_run_id(file.parent),
        checkpoint=digest_of(file) or "",
        frames=state["frames"],
        environment=record["environment"] or "",
        algorithm=str(settings.get("algorithm", "ppo")),
        seed=settings.get("seed", 0),
        briskrl=record["versions"].get("briskrl") or "",
        wrappers=_wrappers_of(state),
    )


def _wrappers_of(state: State) -> list[str]:
    """Name the wrappers that the policy was trained under."""
    built, frames = state["provenance"]["wrappers"], state["settings"].get("frame_stack", 1)
    padding = state["settings"].get("frame_padding", "first")
    padded = "" if padding == "first" else f", frame_padding={padding}"
    stack = f"FrameStackObservation (frame_stack={frames}{padded})"
    return [stack if name == "FrameStackObservation" and frames > 1 else name for name in built]
