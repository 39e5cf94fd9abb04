"""The docs agree with the schema, and what they show runs."""

import re
import shlex
import sys

import pytest
import yaml

from briskrl import Trainer, compare
from briskrl.app import schema
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SHORT = ["num_frames=1", "rollout_steps=8", "ppo_epoch=1", "eval_steps=5", "use_wandb=false"]
SHORT += ["html_report=false", "minibatch_size=8", "num_threads=1", "eval_episodes=2"]


def key_table():
    lines = ["| key | default | free | meaning |", "|---|---|---|---|"]
    for option in schema.OPTIONS.values():
        default = yaml.safe_dump([option.default], default_flow_style=True).strip()[1:-1]
        meaning = re.sub(r"\S*(?:_target_|(?:<|\[')\S*[^\s.,])", r"`\g<0>`", option.help)
        lines.append(f"| `{option.name}` | `{default}` | {'free' * option.free} | {meaning} |")
    return "\n".join(lines) + "\n"


def test_the_configuration_page_lists_the_schema():
    assert (ROOT / "docs/configuration.md").read_text().endswith(key_table()), key_table()


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "\n    python trainer.py" in page.read_text()],
    ids=lambda page: page.name,
)
def test_the_commands_run(page, monkeypatch, tmp_path):
    commands = re.findall(
        r"^    python (trainer\.py|-m briskrl\.compare)(.*)$", page.read_text(), re.MULTILINE
    )
    for program, command in commands:
        is_trainer = program == "trainer.py"
        words = [program, *shlex.split(command, comments=True), *SHORT * is_trainer]
        if page.name in ("off_policy.md", "games.md", "imitation.md") or "sb3_sac" in command:
            words.remove("ppo_epoch=1")
        monkeypatch.setattr(sys, "argv", words)
        (Trainer.cli if is_trainer else compare.main)()
    assert commands and list(tmp_path.rglob("summary.json"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_the_python_runs(page, tmp_path):
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(code.replace("100_000", "1"), {})
    assert list(tmp_path.rglob("checkpoint.pt"))


def test_links_lead_somewhere():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\((?!http)(.+?)\)", page.read_text())
    ]
    assert links
    for page, link in links:
        name, _, anchor = link.partition("#")
        assert (page.parent / name).exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)$", (page.parent / name).read_text(), re.MULTILINE)
            assert anchor in [each.lower().replace(" ", "-") for each in headings], link
