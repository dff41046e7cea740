"""Tells which rank is late or lost, and passes one rank's error to the others.

A collective cannot say whom it waits for. So a thread on each rank keeps a heartbeat in one of Paddle's key-value
stores, which rank 0 hosts. Nothing here is on the path of a step.

A rank that waits inside a device's collective cannot be interrupted, so there the thread ends the process.
"""

import faulthandler
import json
import os
import threading
import time
from typing import Any

from paddle_embodied.core.errors import LostRankError, RankError, UserError, brief
from paddle_embodied.core.processes import report_failure
from paddle_embodied.distributed.comm.device_tasks import DeviceTask

BEAT_SECONDS = 0.5
_SILENT_BEATS = 5  # a rank that misses this many has stopped, or cannot be reached
_ANSWER_SECONDS = 15.0  # for a diagnosis. Without a link to the store, its calls do not return
_LINGER_SECONDS = 3.0  # that a failing rank stays, so that the others can read why
_STUCK_SECONDS = 5.0  # inside a device's collective, once a failure is known


class Watchdog:
    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout
        self.is_waiting = False  # for other ranks
        self.failure: RankError | None = None  # of any rank, once it is known here
        self._store = store  # only the thread uses it
        self._beats = 0
        self._to_announce: RankError | None = None
        self._suspicion: str | None = None
        self._wake, self._is_stopping = threading.Event(), False
        self._beat()
        self._thread = threading.Thread(target=self._work, name="watchdog", daemon=True)
        self._thread.start()
        self._guard = threading.Thread(target=self._guard_device, name="device watchdog", daemon=True)
        self._guard.start()

    def announce(self, error: BaseException) -> None:
        """Lets the other ranks show this one's error, instead of a lost connection."""
        if isinstance(error, UserError):
            self._to_announce = RankError(f"Rank {self.rank} failed: {error}")
        else:  # such as a device's fault, which a restart may mend
            self._to_announce = LostRankError(f"Rank {self.rank} failed: {type(error).__name__}: {error}")
        self._finish(_LINGER_SECONDS + 1)

    def diagnose(self, has_timed_out: bool) -> RankError:
        """Why a wait has timed out, or else why a collective has failed."""
        self._suspicion = "late" if has_timed_out else "stopped"
        self._finish(_ANSWER_SECONDS)
        return self.failure or LostRankError("Rank 0 cannot be reached. Check its node and the network.")

    def stop(self) -> None:
        """A thread that is still inside Paddle when Python shuts down would abort the process."""
        self._is_stopping = True
        self._finish(_LINGER_SECONDS)
        self._guard.join(_LINGER_SECONDS)

    def _finish(self, seconds: float) -> None:
        self._wake.set()
        self._thread.join(seconds)

    def _work(self) -> None:
        try:
            while self.failure is None and not self._is_stopping:
                self._wake.wait(BEAT_SECONDS)
                self._beat()
                found = self._to_announce
                if found is None and self._suspicion is not None:
                    found = self._find_missing_ranks()
                self._pass_on_failure(found)
        except Exception:  # Paddle raises several kinds when the store has gone
            self.failure = self.failure or _stopped([0])

    def _guard_device(self) -> None:
        while not self._is_stopping:
            time.sleep(BEAT_SECONDS / 2)
            if not DeviceTask.launched:
                continue
            # If the blocked call holds Python's lock, no thread of ours runs again. This timer needs none.
            faulthandler.dump_traceback_later(self.timeout + 2 * _ANSWER_SECONDS, exit=True)
            stalled = DeviceTask.stalled_for()
            if stalled > self.timeout or (self.failure and stalled > _STUCK_SECONDS):
                error = self.failure or self.diagnose(has_timed_out=True)
                report_failure(error, f"Error: {error}")
                os._exit(1)
        faulthandler.cancel_dump_traceback_later()

    def _beat(self) -> None:
        self._beats += 1
        self._store.set(f"beat/{self.rank}", json.dumps([self._beats, self.is_waiting or DeviceTask.stalled_for() > 0]))

    def _find_missing_ranks(self) -> RankError | None:
        def read() -> list[list]:
            return [json.loads(self._store.get(f"beat/{rank}")) for rank in range(self.size)]

        before = read()
        for _ in range(_SILENT_BEATS):
            if self._store.add("failures", 0):
                return None
            time.sleep(BEAT_SECONDS)
            self._beat()
        after = read()
        silent = [rank for rank in range(self.size) if after[rank][0] == before[rank][0]]
        if self._suspicion == "stopped":
            return _stopped(silent) if silent else LostRankError("A collective failed, though every rank is running.")
        late = [rank for rank in range(self.size) if rank in silent or not (before[rank][1] or after[rank][1])]
        who = f"Rank {brief(late)} did not arrive" if late else "The ranks could not reach each other"
        return LostRankError(
            f"{who} within {self.timeout:g} s. If it is only slow, raise --rank-timeout, or `timeout` in "
            "enable_auto_dp()."
        )

    def _pass_on_failure(self, found: RankError | None) -> None:
        """The first failure that any rank reports is the one that all show."""
        failures = self._store.add("failures", int(found is not None))
        if found is not None and failures == 1:
            self._store.set("failure", json.dumps([isinstance(found, LostRankError), str(found)]))
        if failures:
            is_lost, text = json.loads(self._store.get("failure"))
            failure = LostRankError(text) if is_lost else RankError(text)
            self._store.add("informed", 1)
            deadline = time.monotonic() + _LINGER_SECONDS
            # The store ends with rank 0, and a launcher ends all ranks as soon as one exits.
            try:
                while self._store.add("informed", 0) < self.size and time.monotonic() < deadline:
                    time.sleep(0.05)
            finally:
                self.failure = failure


def _stopped(ranks: list[int]) -> LostRankError:
    return LostRankError(f"Rank {brief(ranks)} has stopped. The cause is in its own log.")
