"""A solver API on 127.0.0.1 that holds one definition and enforces its documented limits."""

import base64
import contextlib
import json
import os
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import dimod
import numpy as np
from dwave.cloud.config import load_config, validate_config_v1
from dwave.cloud.solver import StructuredSolver
from dwave.samplers import TreeDecompositionSampler
from dwave.system import DWaveSampler
from dwave.system.coupling_groups import coupling_groups
from dwave.system.samplers.dwave_sampler import qpu_graph

import stoqjax as sx

# With these the job runs, and is billed.
LOST_REPLIES = "late", "dropped", "garbled", "error after running", "queued, then unavailable"
MISHAPS = (*LOST_REPLIES, "offline", "unavailable", "error before running", "dropped on its way")


def small_definition():
    """For tests without the recorded one: the same limits on a small Zephyr graph."""
    properties = dict(sx.dwave.SimulatedQPU(size=2).properties, chip_id="Loopback")
    del properties["simulated"]
    return {
        "identity": {"name": "Loopback", "version": {"graph_id": "1"}},
        "properties": properties,
    }


def _encoded(values, kind):
    return base64.b64encode(np.ascontiguousarray(values, kind).tobytes()).decode()


def _without_answer(job):
    return {name: value for name, value in job.items() if name != "answer"}


def _decoded(text):
    return np.frombuffer(base64.b64decode(text), "<f8").tolist()


class Solver:
    """Thermal at `beta`. It bills `overrun` times Ocean's estimate, and adds that to `billed`.

    `fails(number)` says whether that job, counted from 1, fails. `mishap()` names what befalls a
    submission, from `MISHAPS`, or gives None. Jobs can be looked up if the solver `lists` them.
    """

    def __init__(self, definition, beta, fails=lambda number: False):
        self.definition = {"status": "ONLINE", "avg_load": 0.0} | definition
        self.properties, self.beta, self.fails = definition["properties"], beta, fails
        self.jobs, self.rejections, self.records = 0, [], {}
        self.mishap, self.lists, self.overrun, self.billed = lambda: None, True, 1.0, 0.0

    def submit(self, problem, is_offline):
        record = self._answer(problem, is_offline)
        self.records[record["id"]] = record
        return record

    def _answer(self, problem, is_offline):
        self.jobs += 1
        status = {
            "id": str(self.jobs),
            "type": "ising",
            "solver": self.definition["identity"],
            "label": problem.get("label"),
            "submitted_on": "2026-07-01T00:00:00Z",
        }
        if is_offline:
            return status | {"status": "FAILED", "error_message": "Solver is offline"}
        bqm, parameters = self._problem(problem["data"]), problem["params"]
        if fault := self._fault(bqm, parameters):
            self.rejections.append(fault)
        if fault or self.fails(self.jobs):
            return status | {"status": "FAILED", "error_message": fault or "Internal error"}
        reads, qubits = parameters.get("num_reads", 1), sorted(bqm.variables)
        found = TreeDecompositionSampler().sample(
            bqm, num_reads=reads, beta=self.beta, marginals=False, seed=self.jobs
        )
        spins = found.record.sample[:, [found.variables.index(qubit) for qubit in qubits]]
        microseconds = self.overrun * self._microseconds(bqm, parameters)
        self.billed += 1e-6 * microseconds
        answer = {
            "format": "qp",
            "num_variables": self.properties["num_qubits"],
            "active_variables": _encoded(qubits, "<i4"),
            "energies": _encoded(found.record.energy, "<f8"),
            "num_occurrences": _encoded(np.ones(reads), "<i4"),
            "solutions": _encoded(np.packbits(spins > 0, axis=1), "u1"),
            "timing": {"qpu_access_time": microseconds},
        }
        return status | {"status": "COMPLETED", "answer": answer}

    def _problem(self, data):
        fields = zip(self.properties["qubits"], _decoded(data["lin"]), strict=True)
        h = {qubit: field for qubit, field in fields if not np.isnan(field)}
        used = [(a, b) for a, b in self.properties["couplers"] if a in h and b in h]
        J = {pair: J for pair, J in zip(used, _decoded(data["quad"]), strict=True) if J}
        return dimod.BQM.from_ising(h, J)

    def _microseconds(self, bqm, parameters):
        return StructuredSolver.estimate_qpu_access_time(self, len(bqm.variables), **parameters)

    def _fault(self, bqm, parameters):
        if parameters.get("auto_scale", True) or parameters.get("answer_mode") != "raw":
            return "this server needs auto_scale off and raw answers"
        topology = self.properties["topology"]
        graph = qpu_graph("zephyr", topology["shape"], list(bqm.variables), list(bqm.quadratic))
        sums = [sum(bqm.quadratic[pair] for pair in group) for group in coupling_groups(graph)]
        for name, values in {
            "h_range": bqm.linear.values(),
            "extended_j_range": bqm.quadratic.values(),
            "per_group_coupling_range": sums,
            "num_reads_range": [parameters.get("num_reads", 1)],
            "annealing_time_range": [parameters.get("annealing_time", 20)],
            "problem_run_duration_range": [self._microseconds(bqm, parameters)],
        }.items():
            low, high = self.properties[name]
            if not all(low <= value <= high for value in values):
                return f"outside {name}"
        return None


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        solver, address = self.server.solver, urlsplit(self.path)
        definition, path, query = (
            solver.definition,
            address.path.rstrip("/"),
            parse_qs(address.query),
        )
        if path.endswith("/solvers/remote"):
            self._reply([definition])
        elif path.endswith("/" + definition["identity"]["name"]):
            self._reply(definition)
        elif "id" in query:  # Only a job that was left in the queue is polled.
            self._reply({"error_code": 429, "error_msg": "Try later"}, 429)
        elif solver.lists and "label" in query:
            listed = [job for job in solver.records.values() if job["label"] in query["label"]]
            self._reply([_without_answer(job) for job in listed])
        elif solver.lists and (number := path.removeprefix("/problems/")) in solver.records:
            self._reply(solver.records[number])
        else:
            self._reply({"error_code": 404, "error_msg": "Solver does not exist"}, 404)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers.get("Content-Encoding") == "deflate":
            body = zlib.decompress(body)
        solver, mishap = self.server.solver, self.server.solver.mishap()
        jobs = []
        if mishap in (None, "offline", *LOST_REPLIES):
            jobs = [solver.submit(problem, mishap == "offline") for problem in json.loads(body)]
        if mishap in (None, "offline"):
            self._reply(jobs)
        elif mishap == "late":
            self.rfile.read(1)  # Until the client gives up and hangs up.
        elif mishap == "garbled":
            self._reply([{"status": "COMPLETED"}])
        elif mishap == "queued, then unavailable":
            self._reply([_without_answer(job) | {"status": "PENDING"} for job in jobs])
        elif not mishap.startswith("dropped"):
            code = 503 if mishap == "unavailable" else 500
            self._reply({"error_code": code, "error_msg": mishap}, code)

    def _reply(self, value, status=200):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", self.headers.get("Accept", "application/json"))
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(solver, monkeypatch, folder):
    """Run the server, with an Ocean configuration in which every endpoint is that server."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.solver, url = solver, f"http://127.0.0.1:{server.server_port}/"
    for name in [n for n in os.environ if n.startswith("DWAVE_") or n.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    lines = [
        f"{name} = {url}" for name in ("endpoint", "metadata_api_endpoint", "leap_api_endpoint")
    ]
    configuration = folder / "dwave.conf"
    configuration.write_text(
        "\n".join(["[defaults]", "token = fake", "cache_enabled = no", *lines])
    )
    monkeypatch.setenv("DWAVE_CONFIG_FILE", str(configuration))
    loaded = validate_config_v1(load_config())
    assert {loaded.endpoint, loaded.metadata_api_endpoint, loaded.leap_api_endpoint} == {url}
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield url
    finally:
        server.shutdown()
        server.server_close()


@contextlib.contextmanager
def connected(solver, monkeypatch, folder, **options):
    """Ocean's own sampler, talking to that solver alone."""
    with serving(solver, monkeypatch, folder) as url:
        options |= dict.fromkeys(("endpoint", "metadata_api_endpoint", "leap_api_endpoint"), url)
        sampler = DWaveSampler(config_file=False, token="fake", cache_enabled=False, **options)
        with contextlib.closing(sampler):
            yield sampler
