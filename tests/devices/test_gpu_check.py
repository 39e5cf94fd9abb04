import re

import pytest

from benchmarks import accelerator, gpu_check
from briskrl import devices


def broken(shape, device, lap):
    raise RuntimeError("an illegal memory access")


@pytest.mark.slow
@pytest.mark.skipif(devices.accelerator() is not None, reason="make gpu-check does it for real")
def test_a_dry_run_goes_on_past_failures_and_reports_each(tmp_path, monkeypatch):
    tests = {"Here": ("test_graphs.py", "target_kl"), "Missing": ("no_such_file.py", "")}
    monkeypatch.setattr(gpu_check, "_TESTS", tests)
    contenders = accelerator.contenders

    def with_a_fault(shape, device):
        own = contenders(shape, device)
        if shape.env == "CartPole-v1":
            return {"SB3": own["SB3"], "broken": broken} | own
        return {name: own[name] for name in ("SB3", "graphs and bf16")}

    monkeypatch.setattr(accelerator, "contenders", with_a_fault)
    report = tmp_path / "report.md"
    assert not gpu_check.check("simulated", report, 10, "", list(accelerator.WORKLOADS))
    text = report.read_text()
    assert "## Here: passed" in text and "1 passed" in text and "- torch: 2." in text
    assert re.findall(r"#+ (.*): FAILED", text) == ["Missing", "mlp, broken"], text
    assert "an illegal memory access" in text
    assert len(re.findall(r"\| [\d,]+ \| \d+\.\d\d \|", text)) == 5 + 3 * 2
    assert re.search(r"\| 256 environments \| \d", text)
