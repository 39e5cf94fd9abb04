"""A stand-in for wandb's server on the loopback interface, for the real client to talk to."""

import gzip
import json
import re
import sys
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.reporting.wandb_files import rows_in

ENTITY = "team"


@dataclass
class StoredRun:
    fields: dict = field(default_factory=dict)  # the variables of UpsertBucket
    lines: dict = field(default_factory=dict)  # of the history, by offset
    summary: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)
    exit_code: int | None = None
    is_preempted: bool = False

    @property
    def config(self):
        return {key: each["value"] for key, each in json.loads(self.fields["config"]).items()}

    @property
    def history(self):
        return rows_in(json.loads(self.lines[offset]) for offset in sorted(self.lines))


class WandbServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs = defaultdict(StoredRun)
        self.artifacts = []  # the input of each CreateArtifact, with "files" and "is_committed"
        self.commands = []  # for a sweep agent
        self.refusal = None  # the status with which to answer every request
        self.answering = threading.Event()  # clear it, and requests hang
        self.answering.set()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self.answering.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *request):
        if not isinstance(sys.exception(), ConnectionError):  # a client may give up
            super().handle_error(*request)

    def variables(self):
        """Return the environment that sends all of a client's traffic here."""
        return {
            "WANDB_BASE_URL": self.url,
            "WANDB_API_KEY": "0" * 40,
            "WANDB_ERROR_REPORTING": "false",
            # Or wandb-core may ask a cloud's metadata address what machine this is.
            "WANDB__STATS_COREWEAVE_METADATA_BASE_URL": self.url,
        }

    def graphql(self, query, variables):
        operation = re.search(r"(?:query|mutation)\s+(\w+)", query)[1]
        return getattr(self, f"_{operation}", lambda _: {})(variables)

    def _Viewer(self, _):
        return {"viewer": {"id": "1", "entity": ENTITY, "username": "me", "flags": "{}"}}

    def _bucket(self, name):
        fields = self.runs[name].fields
        project = {"id": "1", "name": fields["project"], "entity": {"id": "1", "name": ENTITY}}
        return {
            "id": name,
            "name": name,
            "displayName": fields.get("displayName"),
            "config": fields.get("config", "{}"),
            "sweepName": fields.get("sweep"),
            "project": project,
            "historyLineCount": len(self.runs[name].lines),
        }

    def _UpsertBucket(self, variables):
        name = variables.get("name") or variables["id"]
        self.runs[name].fields |= {key: x for key, x in variables.items() if x is not None}
        return {"upsertBucket": {"bucket": self._bucket(name)}}

    def _RunResumeStatus(self, variables):
        if not (run := self.runs.get(variables["name"])):
            return {"model": {"bucket": None}}
        state = {
            "summaryMetrics": json.dumps(run.summary),
            "historyTail": json.dumps([run.lines[max(run.lines)]] if run.lines else []),
            "eventsTail": "[]",
            "logLineCount": 0,
            "eventsLineCount": 0,
            "tags": run.fields.get("tags"),
            "wandbConfig": json.dumps({"t": 1}),
        }
        return {"model": {"bucket": self._bucket(variables["name"]) | state}}

    def _CreateRunFiles(self, variables):
        run = variables["run"]
        files = [{"name": x, "uploadUrl": f"{self.url}/{run}/{x}"} for x in variables["files"]]
        return {"createRunFiles": {"runID": run, "uploadHeaders": [], "files": files}}

    def _ArtifactType(self, _):
        return {"project": None}

    def _CreateArtifact(self, variables):
        self.artifacts.append(variables["input"] | {"files": {}, "is_committed": False})
        artifact = {"id": "1", "state": "PENDING", "artifactSequence": {}}
        return {"createArtifact": {"artifact": artifact}}

    def _CreateArtifactManifest(self, _):
        file = {"id": "1", "uploadUrl": f"{self.url}/artifact/manifest", "uploadHeaders": []}
        return {"createArtifactManifest": {"artifactManifest": {"id": "1", "file": file}}}

    def _CreateArtifactFiles(self, variables):
        files = variables["input"]["artifactFiles"]
        urls = [f"{self.url}/artifact/{each['name']}" for each in files]
        edges = [{"node": {"uploadUrl": url, "artifact": {"id": "1"}}} for url in urls]
        return {"createArtifactFiles": {"files": {"edges": edges}}}

    def _CommitArtifact(self, _):
        self.artifacts[-1]["is_committed"] = True
        return {"commitArtifact": {"artifact": {"id": "1"}}}

    def _CreateAgent(self, _):
        return {"createAgent": {"agent": {"id": "1"}}}

    def _Heartbeat(self, _):
        commands = [self.commands.pop(0)] if self.commands else []
        return {"agentHeartbeat": {"commands": json.dumps(commands)}}

    def upload(self, owner, name, content):
        files = self.artifacts[-1]["files"] if owner == "artifact" else self.runs[owner].files
        files[name] = content

    def file_stream(self, name, message):
        run, files = self.runs[name], message.get("files", {})
        if history := files.get("wandb-history.jsonl"):
            run.lines |= enumerate(history["content"], history["offset"])
        if summary := files.get("wandb-summary.json"):
            run.summary = json.loads(summary["content"][-1])
        run.is_preempted |= message.get("preempting", False)
        if message.get("complete"):
            run.exit_code = message["exitcode"]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, parts = self.server, self.path.split("/")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        server.answering.wait()
        if server.refusal:
            self._answer(server.refusal, {"errors": [{"message": "refused"}]})
        elif self.command == "PUT":
            server.upload(parts[1], "/".join(parts[2:]), body)
            self._answer(200, {})
        elif parts[-1] == "graphql":
            request = json.loads(body)
            self._answer(200, {"data": server.graphql(request["query"], request.get("variables"))})
        elif parts[-1] == "file_stream":
            server.file_stream(parts[-2], json.loads(body))
            self._answer(200, {})
        else:
            self._answer(404, {})

    do_PUT = do_GET = do_POST

    def _answer(self, status, content):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
