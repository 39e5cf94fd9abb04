import pytest

from briskrl import Callback
from tests.helpers import Watch, have_same_weights, rows

EVERY_UPDATE = {"log_interval": 128, "learning_rate": 1e-3}


class Edit(Callback):
    def __init__(self, texts):
        self.texts = texts

    def on_update(self, run):
        if run.frames in self.texts:
            (run.log_dir / "steer.yaml").write_bytes(self.texts[run.frames])


def column(folder, key):
    return [row.get(f"schedule/{key}") for row in rows(folder)]


def test_an_edit_takes_effect_is_logged_and_survives_a_resume(fit, backend, capsys):
    edit = Edit({256: "learning_rate: 0\r\nentropy_coef: 1e-2\r\n".encode("utf-16")})
    folder = fit(callbacks=[edit], backend=backend, normalize_obs=False, **EVERY_UPDATE)["dir"]
    said = f"steered at 256 frames: learning_rate from {1e-3 / 1.008:g} to 0. Its automatic decay"
    assert said in capsys.readouterr().err
    (folder / "steer.yaml").unlink()
    watch = Watch()
    fit(log_dir=folder, num_frames=640, callbacks=[watch], normalize_obs=False, **EVERY_UPDATE)
    assert column(folder, "learning_rate") == pytest.approx([1e-3, 1e-3 / 1.004, 0, 0, 0])
    assert column(folder, "entropy_coef") == [None, None, 0.01, 0.01, 0.01]
    assert watch.updates[0]["loss/approx_kl"] == pytest.approx(0, abs=1e-9)


def test_a_schedule_is_a_factor_on_the_steered_value(fit):
    edit = Edit({256: b"clip_param: 0.4"})
    folder = fit(callbacks=[edit], schedule={"clip_param": "linear"}, **EVERY_UPDATE)["dir"]
    assert column(folder, "clip_param") == pytest.approx([0.2, 0.15, 0.2, 0.1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"learning_rat: 0", "Did you mean learning_rate"),
        (b"learning_rate: 0\nclip_param: -1", "must be above 0"),
        (b"learning_rate: .nan", "must be a number"),
        (b"learning_rate=0", "key: value"),
        (b"learning_rate: [", "not a YAML file"),
    ],
)
def test_a_bad_edit_is_reported_once_and_ignored(fit, capsys, text, message):
    folder = fit(callbacks=[Edit({128: text})])["dir"]
    printed = capsys.readouterr().err
    assert message in printed and printed.count("is ignored") == 1
    assert have_same_weights(folder, fit()["dir"])


@pytest.mark.parametrize(("target", "factor"), [(1e-12, 1 / 1.5), (10, 1.5)])
def test_an_adaptive_rate_moves_towards_its_target_across_a_resume(fit, tmp_path, target, factor):
    schedule = {"learning_rate": "adaptive", "kl_target": target}
    for frames in (256, 512):
        fit(log_dir=tmp_path / "a", num_frames=frames, schedule=schedule, **EVERY_UPDATE)
    expected = [1e-3 * factor**n for n in range(4)]
    assert column(tmp_path / "a", "learning_rate") == pytest.approx(expected)
