"""Records a control loop's episodes on a thread of its own. Nothing that happens there reaches the loop."""

import atexit
import logging
import queue
import shutil
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from paddle_embodied.core.errors import require
from paddle_embodied.data.recording import Recording
from paddle_embodied.data.takes import Take, Tick, frames_of

MOST_WAITING_BYTES = 1 << 30  # of frames that are not yet encoded
logger = logging.getLogger(__name__)


class Recorder:
    def __init__(self, recording: Recording, default_prompt: str | None) -> None:
        self.recording, self.default_prompt, self.lost_episodes = recording, default_prompt, 0
        self._jobs: queue.SimpleQueue = queue.SimpleQueue()
        self._ticks, self._is_behind = 0, False  # of the episode in hand, as the loop sees it
        self._sent_bytes = self._done_bytes = 0  # each is written by one thread
        self._take: Take | None = None
        self._failure: str | None = None
        self._thread = threading.Thread(target=self._work, name="recorder", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def check(self, observation: Mapping[str, Any]) -> None:
        """Before an episode's first action."""
        if self._ticks:
            return
        frames = frames_of(observation)
        for camera, frame in frames.items():
            is_rgb = isinstance(frame, np.ndarray) and frame.dtype == np.uint8 and frame.shape[2:] == (3,)
            require(is_rgb, f"To be recorded, '{camera}' must be one uint8 RGB array, [H, W, 3].")
        require(frames or observation.get("state") is not None, "A recorded observation needs `images` or `state`.")
        self.recording.check_cameras({camera: frame.shape for camera, frame in frames.items()})

    def add(self, observation: Mapping[str, Any], *played: Any) -> None:
        """Takes what `Tick.of` does."""
        self._ticks += 1
        self._is_behind |= self._sent_bytes - self._done_bytes > MOST_WAITING_BYTES
        if not self._is_behind:
            tick = Tick.of({**observation, "prompt": observation.get("prompt") or self.default_prompt}, *played)
            self._sent_bytes += _bytes(tick)
            self._jobs.put((self._add, tick))

    def end_episode(self, success: bool | None) -> None:
        if self._ticks:
            self._jobs.put((self._end, success, self._is_behind))
        self._ticks, self._is_behind = 0, False

    def close(self) -> None:
        """Ends the episode in hand, and waits until all is on the disk."""
        atexit.unregister(self.close)
        if self._thread.is_alive():
            self.end_episode(None)
            self._jobs.put(None)
            self._thread.join()
            self.recording.close()

    def _work(self) -> None:
        for job, *arguments in iter(self._jobs.get, None):
            job(*arguments)

    def _add(self, tick: Tick) -> None:
        try:
            if self._failure is None:
                self._take = self._take or Take(self.recording.scratch, self.recording.fps)
                self._take.add(tick)
        except Exception as error:
            self._fail(str(error))
        self._done_bytes += _bytes(tick)

    def _end(self, success: bool | None, was_behind: bool) -> None:
        if was_behind:
            self._fail("this machine cannot encode the frames as fast as they come. Record smaller ones")
        try:
            if self._take is not None:
                self.recording.add(self._take.finish(success))
        except Exception as error:
            self._fail(str(error))
        self._take, self._failure = None, None
        shutil.rmtree(self.recording.scratch, ignore_errors=True)

    def _fail(self, reason: str) -> None:
        if self._take is not None:
            self._take.abandon()
        if self._failure is None:
            self.lost_episodes += 1
            logger.warning(f"This episode is not recorded: {reason.rstrip('.')}. The earlier ones are intact.")
        self._take, self._failure = None, reason


def _bytes(tick: Tick) -> int:
    return sum(frame.nbytes for frame in tick.images.values())
