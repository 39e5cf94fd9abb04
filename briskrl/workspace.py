"""Make a wandb workspace for briskrl's metrics: `python -m briskrl.workspace ENTITY PROJECT`."""

import argparse
import sys
from typing import Any

from briskrl.errors import UserError
from briskrl.extras import require
from briskrl.reporting.pages import SECTIONS


def build(entity: str, project: str) -> Any:
    require("wandb_workspaces", "workspace", "A workspace")
    from wandb_workspaces import workspaces
    from wandb_workspaces.reports.v2 import LinePlot

    sections = [
        workspaces.Section(
            name=name,
            panels=[LinePlot(title=key, x="frames", y=[key]) for key in keys],
            is_open=True,
        )
        for name, keys in SECTIONS.items()
    ]
    settings = workspaces.WorkspaceSettings(x_axis="frames")
    return workspaces.Workspace(entity, project, "briskrl", sections, settings)


def main() -> None:
    parser = argparse.ArgumentParser("python -m briskrl.workspace", description=__doc__)
    parser.add_argument("entity", help="your wandb team or user")
    parser.add_argument("project", nargs="?", default="briskrl")
    options = parser.parse_args()
    import wandb

    try:
        workspace = build(options.entity, options.project)
        if not wandb.login(prompt=False, verify=False):
            raise UserError("A workspace is kept on wandb's server. Run `wandb login` first.")
        print(workspace.save().url)
    except (UserError, wandb.Error) as error:
        sys.exit(f"briskrl: {error}")


if __name__ == "__main__":
    main()
