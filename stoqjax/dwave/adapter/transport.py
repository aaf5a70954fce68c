"""Getting one job answered within the budget, over a line that may fail.

A job whose reply is lost may have run all the same. It stays on the bill, and is looked up by its
label: the server then tells its true cost, and gives its reads, so that they are not bought twice.
"""

import contextlib
import math
import socket
import uuid
from collections.abc import Iterator
from time import sleep
from typing import NamedTuple

import dimod
import numpy as np
from dwave.cloud import api
from dwave.cloud import exceptions as ocean

from stoqjax.dwave.adapter.budget import Budget
from stoqjax.dwave.adapter.device import Device, refuse_hybrid
from stoqjax.dwave.adapter.settings import Settings
from stoqjax.errors import NotConverged, StoqjaxError

ATTEMPTS = 3
_FIRST_WAIT, _BACK_OFF, _LONGEST_WAIT = 1.0, 3.0, 15.0
# A job is cut to fit the budget, but not to less than this share.
_LEAST_SHARE = 0.25

# The solver's own word that a job did not run.
_NOT_RUN = ocean.SolverFailureError, ocean.SolverOfflineError, ocean.CanceledFutureError
_UNREACHABLE = ConnectionRefusedError, socket.gaierror, ocean.SolverNotFoundError
_LATE = TimeoutError, ocean.RequestTimeout, ocean.PollingTimeout
_TOO_MANY_REQUESTS, _UNAVAILABLE, _GATEWAY_TIMEOUT = 429, 503, 504


class _Failure(NamedTuple):
    """What an error says about its job. One that `is_late` may still be on its way."""

    is_free: bool
    is_outage: bool
    is_late: bool

    @classmethod
    def of(cls, error: BaseException, may_be_queued: bool) -> "_Failure":
        """Once a job is in the queue, a server that turns us away runs it nonetheless."""
        causes = list(_causes(error))
        codes = {code for cause in causes if (code := getattr(cause, "error_code", None))}

        def has(*kinds: type) -> bool:
            return any(isinstance(cause, kinds) for cause in causes)

        is_away = has(*_UNREACHABLE) or bool(codes & {_TOO_MANY_REQUESTS, _UNAVAILABLE})
        is_turned_away = is_away or any(code in range(400, 500) for code in codes)
        return cls(
            is_free=has(*_NOT_RUN) or (is_turned_away and not may_be_queued),
            is_outage=is_away or has(ocean.SolverOfflineError) or "offline" in str(error).lower(),
            is_late=has(*_LATE) or _GATEWAY_TIMEOUT in codes,
        )


class _Lost(NamedTuple):
    reads: int
    is_late: bool


class Transport:
    """Sends jobs on `n_qubits` qubits with `parameters`, which may change between jobs.

    `is_paid` is None for a sampler that does not say it is a QPU, until an answer shows it.
    """

    def __init__(self, device: Device, n_qubits: int, settings: Settings) -> None:
        self.device, self.parameters = device, dict(settings.parameters)
        self.budget, self.failures = Budget(settings.budget), 0
        self.is_paid = True if device.limits.is_qpu else None
        self._n_qubits, self._patience = n_qubits, settings.retry_seconds
        self._lost: dict[str, _Lost] = {}
        self._answered: str | None = None
        self._largest = 0, 0.0

    def seconds(self, reads: int) -> float:
        """The estimated cost of one job."""
        limits = self.device.limits
        return limits.seconds(self._n_qubits, reads, self.parameters) if self.is_paid else 0.0

    def answer(
        self, bqm: dimod.BinaryQuadraticModel, reads: int, rng: np.random.Generator
    ) -> dimod.SampleSet:
        """So many reads, or fewer near the end of the budget."""
        if self.is_paid is None and self.budget.limit < math.inf:
            self._persist(bqm, 1, rng)  # There may be a QPU inside.
        return self._persist(bqm, reads, rng)

    def _persist(
        self, bqm: dimod.BinaryQuadraticModel, reads: int, rng: np.random.Generator
    ) -> dimod.SampleSet:
        labels: list[str] = []
        faults, waited, wait, is_queued = 0, 0.0, _FIRST_WAIT, False
        while True:
            if not is_queued:
                labels.append(self._new_label())
                outcome = self._attempt(bqm, self._affordable(reads), labels[-1], rng)
                if isinstance(outcome, dimod.SampleSet):
                    if len(labels) > 1:
                        self._inquire()
                    return outcome
                error, failure = outcome
                self.failures, faults = self.failures + 1, faults + (not failure.is_outage)
            found = [answer for label, answer in self._inquire().items() if label in labels]
            for answer in found:
                if answer is not None:
                    return answer
            is_queued = bool(found)
            is_waited_for = is_queued or failure.is_outage
            if waited >= self._patience if is_waited_for else faults >= ATTEMPTS:
                fault = f"a job failed {ATTEMPTS} times on {self.device.name}"
                if is_waited_for:
                    fault = f"{self.device.name} gave no answer in retry_seconds={waited:g}"
                raise NotConverged(f"{fault} ({type(error).__name__}: {error})") from error
            if is_waited_for or self.is_paid:
                pause = min(wait, max(self._patience - waited, 0))
                sleep(pause)
                waited, wait = waited + pause, min(_BACK_OFF * wait, _LONGEST_WAIT)

    def _new_label(self) -> str:
        """Not drawn from the key: a second run with that key must not find the first one's jobs."""
        return f"{self.parameters.get('label', 'stoqjax')} {uuid.uuid4().hex[:12]}"

    def _affordable(self, reads: int) -> int:
        budget = self.budget
        if self.is_paid and not self.device.limits.is_qpu:
            # Its timing is a guess, but a longer job costs no more a read than a shorter one.
            timed, cost = self._largest
            multiple = (budget.limit - budget.spent) / max(cost, 1e-9)
            reads = int(min(reads, timed * multiple)) if multiple >= 1 else 0
        fixed, whole = self.seconds(0), self.seconds(reads)
        if reads and whole <= budget.room:
            return reads
        share = (budget.room - fixed) / (whole - fixed) if whole > fixed else 0.0
        if share >= _LEAST_SHARE and int(share * reads):
            return int(share * reads)
        lost = f", of which {budget.unconfirmed:.3g} s went to jobs whose replies were lost"
        raise NotConverged(
            f"the next job could pass the budget of {budget.limit:g} s of QPU time"
            f"{lost if budget.unconfirmed else ''}; raise max_qpu_seconds"
        )

    def _attempt(
        self, bqm: dimod.BinaryQuadraticModel, reads: int, label: str, rng: np.random.Generator
    ) -> dimod.SampleSet | tuple[Exception, _Failure]:
        device, sampleset = self.device, None
        parameters = self.parameters | ({"label": label} if device.client else {})
        try:
            self.budget.charge(label, self.seconds(reads))
            sampleset = device.submit(bqm, reads, int(rng.integers(2**31 - 1)), parameters)
            sampleset.resolve()  # A server's errors appear only now.
        except StoqjaxError:
            self.budget.refund(label)
            raise
        except Exception as error:  # Ocean's errors share no base.
            failure = _Failure.of(error, device.may_have_queued(sampleset))
            if failure.is_free:
                self.budget.refund(label)
            else:
                self._lost[label] = _Lost(reads, failure.is_late)
            return error, failure
        self._settle(label, reads, sampleset)
        self._answered = label
        return sampleset

    def _settle(self, label: str, reads: int, sampleset: dimod.SampleSet) -> None:
        info = sampleset.info
        microseconds = info.get("charge_time", (info.get("timing") or {}).get("qpu_access_time"))
        self.is_paid = self.is_paid or microseconds is not None
        # A composite may drop the timing, and may repeat the job.
        repeats = max(1.0, float(sampleset.record.num_occurrences.sum()) / reads)
        cost = repeats * self.seconds(reads) if microseconds is None else 1e-6 * microseconds
        self.budget.settle(label, float(cost))
        self._largest = max(self._largest, (reads, float(cost)))
        if "charge_time" in info:
            refuse_hybrid(self.device.name)

    def _inquire(self) -> dict[str, dimod.SampleSet | None]:
        """The lost jobs that the server has, each with its answer, or None if that is to come."""
        client, found = self.device.client, dict[str, dimod.SampleSet | None]()
        if client is None or not self._lost:
            return found
        # Whatever cannot be found out now stays on the bill.
        with contextlib.suppress(Exception), api.Problems.from_config(client.config) as problems:

            def ids(label: str) -> list[str]:
                return [job.id for job in problems.list_problems(label=label) if job.label == label]

            for label, lost in reversed(list(self._lost.items())):
                if listed := ids(label):
                    found[label] = None
                    try:
                        answer = client.retrieve_answer(listed[0]).sampleset
                        answer.resolve()
                    except _NOT_RUN:
                        self.budget.refund(label)
                        del found[label], self._lost[label]
                    else:
                        found[label] = answer
                        self._settle(label, self._lost.pop(label).reads, answer)
                # A job's absence counts only from a server that lists the ones which it answered.
                elif not lost.is_late and self._answered and ids(self._answered):
                    self.budget.refund(label)
                    del self._lost[label]
        return found


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
