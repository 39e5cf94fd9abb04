"""Environments on dm_env_rpc servers, all of which the tests start on loopback."""

import datetime
import ipaddress
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from unittest import mock

import grpc
import gymnasium
import numpy as np
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from dm_env_rpc.v1 import (
    compliance,
    connection,
    dm_env_rpc_pb2 as messages,
    dm_env_rpc_pb2_grpc as services,
    tensor_spec_utils,
)
from dm_env_rpc.v1.spec_manager import SpecManager
from dm_env_rpc.v1.tensor_utils import pack_tensor, unpack_tensor
from gymnasium import spaces
from hydra.core.override_parser.overrides_parser import OverridesParser

from briskrl import Trainer, UserError
from briskrl.app import schema
from briskrl.envs.make import EnvRecipe
from briskrl.settings.overrides import rewrite_override
from briskrl.settings.trust import risks_in
from tests.helpers import ROOT, arguments, have_same_weights, summary_of, wait_for

SEEDED = {"seed_setting": "reset.seed"}
TOKEN = "made-up-for-this-test"


@contextmanager
def example_server(*options):
    command = [sys.executable, ROOT / "examples/rpc_server.py", "--port", "0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip(), process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def corridor():
    with example_server() as (address, _):
        yield address


def spec(name, dtype=messages.FLOAT, shape=(), low=None, high=None):
    made = messages.TensorSpec(name=name, dtype=dtype, shape=shape)
    if low is not None or high is not None:
        tensor_spec_utils.set_bounds(made, low, high)
    return made


X, REWARD, MOVE = spec("x"), spec("reward"), spec("move", messages.INT32, low=0, high=1)


class Scripted(services.EnvironmentServicer):
    """Notes each request. A step gives `values`, and 1 for the rest. `before` may interfere."""

    def __init__(self, observations=(X, REWARD), actions=(MOVE,), token=None):
        self.describe(observations, actions)
        self.token, self.requests = token, []
        self.state, self.values, self.before = messages.RUNNING, {}, {}

    def describe(self, observations, actions=(MOVE,)):
        self.specs = messages.ActionObservationSpecs(
            observations=dict(enumerate(observations)), actions=dict(enumerate(actions))
        )

    def Process(self, requests, context):
        given = dict(context.invocation_metadata()).get("authorization")
        if self.token and given != f"Bearer {self.token}":
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong token")
        for request in requests:
            kind = request.WhichOneof("payload")
            self.requests.append((kind, getattr(request, kind)))
            answer = self.before.get(kind, lambda: None)()
            if answer == "end":
                return
            yield messages.EnvironmentResponse(**answer or {kind: self.answer(kind, request)})

    def answer(self, kind, request):
        if kind == "step":
            tensors = {uid: self.tensor(uid) for uid in request.step.requested_observations}
            return {"state": self.state, "observations": tensors}
        if kind == "create_world":
            return {"world_name": "ours"}
        return {"specs": self.specs} if kind in ("join_world", "reset") else {}

    def tensor(self, uid):
        each = self.specs.observations[uid]
        return pack_tensor(self.values.get(each.name, np.ones(each.shape)), each.dtype)

    @property
    def kinds(self):
        return [kind for kind, _ in self.requests]

    def settings(self, kind):
        found = [request.settings for each, request in self.requests if each == kind]
        return [{name: unpack_tensor(x).tolist() for name, x in each.items()} for each in found]


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(stack):
    def serve(service, credentials=None):
        server = grpc.server(ThreadPoolExecutor(16))
        services.add_EnvironmentServicer_to_server(service, server)
        if credentials:
            port = server.add_secure_port("127.0.0.1:0", credentials)
        else:
            port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        stack.callback(lambda: server.stop(None).wait())
        return f"dm_env_rpc://127.0.0.1:{port}"

    return serve


@pytest.fixture
def build(stack, serve):
    def build(env, rank=0, **env_kwargs):
        address = env if isinstance(env, str) else serve(env)
        return stack.enter_context(closing(EnvRecipe(address, env_kwargs=env_kwargs)(rank, 7)))

    return build


class Connected:
    """What the library's compliance suite asks of each of its classes."""

    connection = world_name = specs = None
    required_world_settings = {}
    invalid_world_settings = {"length": pack_tensor(1), "colour": pack_tensor(3)}
    invalid_join_settings = {"colour": pack_tensor(3)}
    has_multiple_world_support = True

    @pytest.fixture(autouse=True)
    def _connect(self, corridor):
        address = corridor.removeprefix("dm_env_rpc://")
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            self.connection = connection.Connection(channel)
            self.world_name = self.connection.send(messages.CreateWorldRequest()).world_name
            if isinstance(self, compliance.Step):
                self.specs = self.join()
            yield
            self.connection._stream.write(None)  # ends its thread

    def join(self):
        return self.connection.send(messages.JoinWorldRequest(world_name=self.world_name)).specs


class TestCreateDestroyWorld(Connected, compliance.CreateDestroyWorld):
    pass


class TestJoinLeaveWorld(Connected, compliance.JoinLeaveWorld):
    pass


class TestReset(Connected, compliance.Reset):
    join_world = Connected.join


class TestResetWorld(Connected, compliance.ResetWorld):
    pass


class TestStep(Connected, compliance.Step):
    pass


@pytest.mark.slow
def test_it_learns_the_same_bits_with_and_without_workers(corridor, fit):
    settings = {"env": corridor, "env_kwargs": SEEDED | {"create_settings": {"length": 4}}}
    settings |= {"num_frames": 1536, "ppo_epoch": 8, "learning_rate": 3e-3}
    settings |= {"eval_interval": 1536, "eval_episodes": 12}
    alone, shared = fit(**settings), fit(**settings, num_workers=2)
    assert alone["eval/return"] > 0.9 and shared["eval/return"] > 0.9
    assert have_same_weights(alone["dir"], shared["dir"])
    policy = Trainer.load_policy(alone["dir"])
    assert policy.predict({"position": 0.0, "goal": 0.75})[0] == 1
    assert policy.predict({"position": 0.75, "goal": 0.0})[0] == -1
    scores = Trainer.train(mode="eval", load_path=alone["dir"], use_wandb=False)
    assert scores["eval/return"] > 0.9


def test_specs_become_spaces_that_train(build, serve, fit):
    observations = [
        spec("arm.angle", messages.DOUBLE, [2], low=[-1.0, -2.0]),
        spec("arm.grips", messages.BOOL),
        spec("camera", messages.UINT8, [8, 8, 3]),
        spec("count", messages.INT32),
        spec("floor", messages.INT32, low=-1, high=3),
        spec("lamps", messages.BOOL, [3]),
        spec("order", messages.STRING),
        spec("score", messages.INT32, low=0, high=10**6),
    ]
    actions = [
        spec("arm.force", shape=[2], low=-1.0, high=1.0),
        spec("arm.turn", messages.DOUBLE),
        spec("gears", messages.INT8, [2], low=-1, high=[1, 2]),
        spec("jump", messages.BOOL),
        spec("pick", messages.UINT32, high=4),
    ]
    server = Scripted([*observations, X, spec("reward", shape=[1]), spec("discount")], actions)
    server.values["order"] = "go left"
    env = build(server)
    angle = spaces.Box(np.array([-1.0, -2.0]), np.inf, dtype=np.float64)
    assert dict(env.observation_space) == {
        "arm": spaces.Dict(angle=angle, grips=spaces.Discrete(2)),
        "camera": spaces.Box(0, 255, (8, 8, 3), np.uint8),
        "count": spaces.Box(-(2**31), 2**31 - 1, (), np.int32),
        "floor": spaces.Discrete(5, start=-1),
        "lamps": spaces.MultiBinary((3,)),
        "order": spaces.Text(4096, min_length=0),
        "score": spaces.Box(0, 10**6, (), np.int32),
        "x": spaces.Box(-np.inf, np.inf, ()),
    }
    turn = spaces.Box(-np.inf, np.inf, (), np.float64)
    assert dict(env.action_space) == {
        "arm": spaces.Dict(force=spaces.Box(-1, 1, (2,)), turn=turn),
        "gears": spaces.MultiDiscrete([3, 4], start=[-1, -1]),
        "jump": spaces.Discrete(2),
        "pick": spaces.Discrete(5),
    }
    observation, _ = env.reset()
    assert observation["order"] == "go left" and observation["camera"].flags.writeable
    assert observation | {"order": "go"} in env.observation_space
    env.step({"arm": {"force": [0.5, -1], "turn": 3}, "gears": [-1, 2], "jump": 1, "pick": 4})
    sent = SpecManager(server.specs.actions).unpack(server.requests[-1][1].actions)
    assert {name: value.tolist() for name, value in sent.items()} == {
        "arm.force": [0.5, -1],
        "arm.turn": 3,
        "gears": [-1, 2],
        "jump": True,
        "pick": 4,
    }
    summary = fit(env=serve(server), max_episode_steps=4, num_envs=2, num_frames=64)
    assert summary["train/return"] == 4
    assert server.kinds.count("create_world") == server.kinds.count("destroy_world") + 1


@pytest.mark.parametrize(
    ("observations", "actions", "message"),
    [
        ([X], [MOVE], "no observation named `reward`.*: x"),
        ([REWARD], [MOVE], "no observations"),
        ([X, spec("reward", shape=[2])], [MOVE], "`reward` must be one number"),
        ([spec("cloud", shape=[-1, 3]), REWARD], [MOVE], "`cloud`.*variable"),
        ([spec("blob", messages.PROTO), REWARD], [MOVE], "`blob`.*PROTO"),
        ([spec("words", messages.STRING, [2]), REWARD], [MOVE], "`words`.*STRING"),
        ([X, spec("x.y"), REWARD], [MOVE], "`x` both"),
        ([X, REWARD], [spec("say", messages.STRING)], "`say`.*env_kwargs.actions"),
    ],
)
def test_unusable_specs_are_refused_and_leave_no_world(observations, actions, message, build):
    server = Scripted(observations, actions)
    with pytest.raises(UserError, match=message):
        build(server)
    assert server.kinds[-2:] == ["leave_world", "destroy_world"]


def test_tensors_can_be_left_out(build):
    observations = [spec("cloud", shape=[-1]), spec("arm.x"), spec("armour"), REWARD]
    server = Scripted(observations, [MOVE, spec("say", messages.STRING)])
    env = build(server, observations=["arm"], actions=["move"])
    assert env.reset()[0] == {"arm": {"x": 1}} and env.action_space == spaces.Discrete(2)
    with pytest.raises(UserError, match="Did you mean armour"):
        build(server, observations=["armor"])


@pytest.mark.parametrize(
    ("state", "discount", "flags"),
    [
        (messages.TERMINATED, 0, (True, False)),
        (messages.TERMINATED, 1, (False, True)),
        (messages.TERMINATED, 0.5, (False, True)),
        (messages.INTERRUPTED, 0, (True, False)),
        (messages.INTERRUPTED, 1, (False, True)),
        (messages.RUNNING, 0, (False, False)),
        (messages.TERMINATED, None, (True, False)),
        (messages.INTERRUPTED, None, (False, True)),
    ],
)
def test_endings_follow_the_discount_or_else_the_state(state, discount, flags, build):
    server = Scripted([X, REWARD] if discount is None else [X, REWARD, spec("discount")])
    env = build(server)
    env.reset()
    server.state, server.values = state, {"discount": discount, "reward": 2, "x": 5}
    assert env.step(0) == ({"x": 5}, 2, *flags, {})


def test_no_action_is_spent_on_the_step_that_ignores_it(build):
    server = Scripted()
    env = build(server)
    env.reset()
    server.state = messages.TERMINATED
    env.step(1)
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(1)
    with pytest.raises(RuntimeError, match="before any action"):
        env.reset()
    assert [len(each.actions) for kind, each in server.requests if kind == "step"] == [0, 1, 0]


def test_a_reset_may_renumber_the_specs_but_not_change_them(build):
    server = Scripted()
    env = build(server)
    server.describe([REWARD, X])
    server.values["x"] = 5
    assert env.reset()[0] == {"x": 5}
    server.describe([REWARD, spec("x", shape=[2])])
    with pytest.raises(UserError, match="changed its specs"):
        env.reset()


def test_a_step_that_breaks_the_protocol_is_refused(build):
    server = Scripted()
    env = build(server)
    server.values["x"] = [1, 2]
    with pytest.raises(UserError, match="does not fit its specs"):
        env.reset()
    server.before["step"] = lambda: {"step": {"state": messages.RUNNING}}
    with pytest.raises(UserError, match=r"lacks observations.*reward, x"):
        env.reset()
    server.before["step"] = lambda: {"step": {}}
    with pytest.raises(UserError, match="`state`"):
        env.reset()


def test_only_the_given_settings_are_sent_and_the_world_is_destroyed(build):
    server = Scripted()
    env = build(
        server,
        create_settings={"map": {"size": [3, 4]}},
        join_settings={"team": "red"},
        reset_settings={"wind": 0.5},
    )
    env.reset(seed=3, options={"night": True})
    env.close()
    env.close()
    assert server.settings("create_world") == [{"map.size": [3, 4]}]
    assert server.settings("join_world") == [{"team": "red"}]
    assert server.settings("reset") == [{"wind": 0.5, "night": True}]
    assert server.kinds[-3:] == ["step", "leave_world", "destroy_world"]
    assert server.requests[-1][1].world_name == "ours"


@pytest.mark.parametrize("kind", ["create_world", "join_world", "reset"])
def test_each_episode_has_its_seed(kind, build):
    server = Scripted()
    env = build(server, seed_setting=f"{kind.removesuffix('_world')}.level_seed")
    for seed in (3, None, 3, None):
        env.reset(seed=seed)
    env.close()
    seeds = [each["level_seed"] for each in server.settings(kind)[-4:]]
    assert seeds[:2] == seeds[2:] and seeds[0] == 3 != seeds[1]
    assert server.kinds.count("create_world") == server.kinds.count("destroy_world")


@pytest.mark.parametrize(
    ("env_kwargs", "message"),
    [
        ({"create_settings": {"colour": 3}}, "CreateWorldRequest: unknown setting: colour"),
        ({"seed_setting": "join.seed"}, "JoinWorldRequest: unknown setting: seed"),
        ({"seed_setting": "seed"}, "as in reset.seed"),
        (SEEDED | {"reset_settings": {"seed": 1}}, "would replace `seed`"),
        ({"join_settings": {"team": None}}, "`team` must be a number"),
        ({"join_settings": 3}, "must be a mapping"),
        ({"timeout": 0}, "above 0"),
        ({"tls_key_file": "key.pem"}, "Give both"),
        ({"tls_ca_file": "absent.pem"}, "Cannot read the file env_kwargs.tls_ca_file"),
        ({"auth_token": "two\nlines"}, "no space or newline"),
    ],
)
def test_bad_settings_are_refused(env_kwargs, message, corridor, build):
    with pytest.raises(UserError, match=message):
        build(corridor, **env_kwargs)


def test_servers_typed_with_commas_share_the_environments_by_rank(serve, build, monkeypatch):
    first, second = Scripted(), Scripted()
    env = f"{serve(first)},{serve(second).removeprefix('dm_env_rpc://')}"
    for rank in range(3):
        build(env, rank)
    assert (first.kinds.count("create_world"), second.kinds.count("create_world")) == (2, 1)
    monkeypatch.setattr(
        sys, "argv", ["trainer.py", *arguments(env=env, num_frames=128, log_dir="run")]
    )
    Trainer.cli()
    assert summary_of("run")["frames"] == 128 and "step" in first.kinds and "step" in second.kinds


def test_a_sweep_keeps_the_servers_of_one_job_together():
    values = ["dm_env_rpc://[::1]:1,localhost:2", "dm_env_rpc://localhost:3", "gym:CartPole-v1"]
    argument = rewrite_override(f"env={','.join(values)}", schema.OPTIONS, {}, is_sweep=True)
    swept = OverridesParser.create().parse_override(argument).sweep_iterator()
    assert [getattr(each, "text", each) for each in swept] == values


@pytest.mark.slow
def test_the_builder_pickles_and_needs_no_torch(corridor):
    code = "import pickle, sys; env = pickle.load(sys.stdin.buffer)(0, 0); env.reset(); env.close()"
    command = [sys.executable, "-c", f"{code}; sys.exit('torch' in sys.modules)"]
    recipe = pickle.dumps(EnvRecipe(corridor.replace("127.0.0.1", "localhost")))
    assert subprocess.run(command, input=recipe, timeout=60, check=False).returncode == 0


def test_another_thread_can_step_it_and_no_thread_outlives_it(corridor, build):
    before = set(threading.enumerate())
    env = build(corridor)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(env.reset).result()
        assert pool.submit(env.step, 0).result()[1] == pytest.approx(-0.05)
    env.close()
    wait_for(lambda: set(threading.enumerate()) <= before)


@pytest.mark.slow
def test_a_server_that_dies_raises_connection_errors(build):
    with example_server() as (address, process):
        stepped, idle = build(address), build(address)
        stepped.reset()
        process.kill()
        process.wait()
        with pytest.raises(ConnectionError, match="is down, or failed in a StepRequest"):
            stepped.step(0)
        with pytest.raises(ConnectionError):
            stepped.reset()
        stepped.close()
        idle.close()
        with pytest.raises(ConnectionError, match="is down"):
            build(address)


@pytest.mark.slow
def test_a_server_that_dies_within_a_step_raises_a_connection_error(build):
    with example_server() as (address, process), ThreadPoolExecutor(1) as pool:
        env = build(address)
        env.reset()
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        step = pool.submit(env.step, 0)
        wait_for(lambda: env._connection._pending is not None)
        process.kill()
        with pytest.raises(ConnectionError, match="is down, or failed in a StepRequest"):
            step.result()


def test_a_silent_server_is_given_up(build, stack):
    server, release = Scripted(), threading.Event()
    stepped, idle = build(server), build(server)
    stack.callback(release.set)
    stepped.reset()
    stepped._connection.timeout = idle._connection.timeout = 0.1
    server.before = dict.fromkeys(["step", "leave_world"], lambda: release.wait() and "end")
    with pytest.raises(ConnectionError, match="did not answer a StepRequest"):
        stepped.step(0)
    idle.close()
    assert server.kinds[-1] == "leave_world"


@pytest.mark.parametrize(
    ("answer", "kind"),
    [("end", ConnectionError), ({"error": {"code": 13, "message": "crashed"}}, RuntimeError)],
)
def test_what_a_retry_may_mend_is_no_user_error(answer, kind, build):
    server = Scripted()
    env = build(server)
    env.reset()
    server.before["step"] = lambda: answer
    with pytest.raises(kind, match="StepRequest"):
        env.step(0)


@pytest.fixture
def channels(monkeypatch):
    """With this, nothing can connect."""
    opened = mock.Mock(side_effect=AssertionError("a channel was opened"))
    monkeypatch.setattr(grpc, "secure_channel", opened)
    monkeypatch.setattr(grpc, "insecure_channel", opened)
    return opened


@pytest.mark.parametrize(
    ("addresses", "message"),
    [
        ("sim.invalid:1", "needs credentials"),
        ("192.0.2.1:1", "needs credentials"),
        ("[2001:db8::1]:1", "needs credentials"),
        ("0.0.0.0:1", "needs credentials"),
        ("127.0.0.1.invalid:1", "needs credentials"),
        ("127.0.0.1:1,sim.invalid:1", "needs credentials"),
        ("localhost", "not host:port"),
        ("localhost:70000", "not host:port"),
        ("localhost:1,", "Address 2"),
        ("user:word@localhost:1", "not host:port"),
    ],
)
def test_an_address_is_refused_before_any_connection(addresses, message, channels, build):
    with pytest.raises(UserError, match=message):
        build(f"dm_env_rpc://{addresses}")
    channels.assert_not_called()


def certify(name):
    """Write a certificate for 127.0.0.1 that is its own authority. Return it and its key."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    subject, day = x509.Name.from_rfc4514_string(f"CN={name}"), datetime.timedelta(1)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(names, critical=False).sign(key, hashes.SHA256())
    paths, pem = (Path(f"{name}.pem"), Path(f"{name}.key")), serialization.Encoding.PEM
    paths[0].write_bytes(certificate.public_bytes(pem))
    plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    paths[1].write_bytes(key.private_bytes(pem, *plain))
    return paths


@pytest.mark.slow
def test_mutual_tls(build):
    certify("client"), certify("server")
    own = {"tls_cert_file": "client.pem", "tls_key_file": "client.key"}
    with example_server("--tls", "client.pem", "server.pem", "server.key") as (address, _):
        assert "goal" in build(address, tls_ca_file="server.pem", **own).reset()[0]
        with pytest.raises(UserError, match="not trusted"):
            build(address, tls_ca_file="client.pem", **own)
        with pytest.raises(UserError, match="not trusted"):
            build(address.replace("127.0.0.1", "localhost"), tls_ca_file="server.pem", **own)
        for lacking in ({}, {"tls_ca_file": "server.pem"}):
            with pytest.raises(ConnectionError):
                build(address, **lacking)


def test_keys_and_tokens_stay_out_of_the_run_folder(serve, build, fit):
    (client, client_key), (certificate, key) = certify("client"), certify("server")
    pair = key.read_bytes(), certificate.read_bytes()
    tls = grpc.ssl_server_credentials([pair], client.read_bytes(), require_client_auth=True)
    address = serve(Scripted(token=TOKEN), tls)
    files = {"tls_ca_file": "server.pem", "tls_cert_file": "client.pem"}
    files |= {"tls_key_file": "client.key"}
    with pytest.raises(UserError, match="wrong token"):
        build(address, **files, auth_token="another")
    run = fit(env=address, env_kwargs=files | {"auth_token": TOKEN}, num_frames=128)
    with pytest.raises(UserError, match="Cannot read the file"):  # the key, in place of its path
        fit(env=address, env_kwargs=files | {"tls_key_file": client_key.read_text()})
    stored = b"".join(x.read_bytes() for x in run["dir"].parent.glob("run*/**/*") if x.is_file())
    assert address.encode() in stored and TOKEN.encode() not in stored
    assert client_key.read_bytes().splitlines()[1] not in stored


def test_a_token_is_never_sent_in_the_clear(build):
    server = Scripted()
    with pytest.raises(ConnectionError):
        build(server, auth_token=TOKEN)
    assert not server.requests


def test_a_stored_address_needs_trust(serve, fit, tmp_path):
    server = Scripted()
    run = fit(env=serve(server), max_episode_steps=2, num_frames=128, eval_episodes=1)
    shutil.rmtree(f"{tmp_path}-state")  # as for another user
    server.requests.clear()
    with pytest.raises(UserError, match="env: 'dm_env_rpc://"):
        Trainer.train(mode="eval", load_path=run["dir"])
    assert not server.requests
    assert Trainer.train(mode="eval", load_path=run["dir"], trust_code=True)["eval/return"] == 2
    risks = risks_in("env_kwargs", SEEDED | {"tls_ca_file": "theirs.pem"})
    assert [risk.name for risk in risks] == ["env_kwargs.tls_ca_file"]
