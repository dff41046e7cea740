"""Talks to a policy server, ours or openpi's. It needs no Paddle."""

import contextlib
import io
import threading
import urllib.parse
from collections.abc import Mapping
from typing import Any

import numpy as np
from websockets.exceptions import WebSocketException
from websockets.sync.client import connect

from paddle_embodied.core.errors import ServerUnreachable, UserError, brief, require
from paddle_embodied.serving import wire
from paddle_embodied.serving.history import History
from paddle_embodied.serving.streaming import ActionStream, PolicyLate

__all__ = ["ActionStream", "History", "PolicyClient", "PolicyLate", "ServerUnreachable"]
_MAX_REPLY_BYTES = 1 << 28


_MAY_CHANGE = {"checkpoint", "max_batch"}  # the same policy may be served from a copy, or in larger batches


def _as_jpeg(frames: Any, quality: int) -> Any:
    """Anything but RGB frames is sent as it is, and the server says what is wrong with it."""
    from PIL import Image

    is_rgb = isinstance(frames, np.ndarray) and frames.dtype == np.uint8 and frames.shape[-1:] == (3,)
    if not is_rgb or frames.ndim not in (3, 4) or not frames.size:
        return frames
    if frames.ndim == 4:
        return [_as_jpeg(frame, quality) for frame in frames]
    file = io.BytesIO()
    Image.fromarray(frames).save(file, "JPEG", quality=quality)
    return file.getvalue()


class PolicyClient:
    """Has the methods of what `load_policy` returns."""

    def __init__(
        self, url: str, api_key: str | None = None, timeout: float = 600.0, jpeg_quality: int | None = None
    ) -> None:
        """With `jpeg_quality`, the frames in `images` travel as JPEG, for a slow network."""
        require(jpeg_quality is None or jpeg_quality in range(1, 101), "`jpeg_quality` must be from 1 to 100.")
        self.jpeg_quality = jpeg_quality
        self.url, self.timeout = url if "://" in url else f"ws://{url}", timeout
        self._headers = {"Authorization": f"Api-Key {api_key}"} if api_key else None
        self._stack, self._lock = contextlib.ExitStack(), threading.RLock()
        self._is_owed = False  # a reply, to a request whose caller was interrupted
        self.metadata: dict[str, Any] = self._connect()
        if jpeg_quality and not self.metadata.get("takes_jpeg"):
            self.close()
            raise UserError(f"{self.url} does not take JPEG frames. Leave `jpeg_quality` out.")

    def _connect(self) -> dict[str, Any]:
        """Returns the metadata, which the server sends first."""
        options: dict[str, Any] = {"additional_headers": self._headers}
        try:
            if urllib.parse.urlsplit(self.url).hostname in ("127.0.0.1", "localhost", "::1"):
                options["proxy"] = None
            opening = connect(self.url, compression=None, max_size=_MAX_REPLY_BYTES, ping_interval=None, **options)
            self._connection = self._stack.enter_context(opening)
        except (OSError, ValueError, WebSocketException) as error:
            raise ServerUnreachable(
                f"Cannot connect to {self.url}: {error}. Check that the server is running, its address and the API key."
            ) from None
        self._is_owed = False
        return self._exchange(None)

    def reconnect(self) -> None:
        """Opens a new connection, and so a new episode. The server must still have the same policy."""
        with self._lock:
            self.close()
            now = self._connect()
            keys = (now.keys() | self.metadata.keys()) - _MAY_CHANGE
            if changed := sorted(key for key in keys if wire.pack(now.get(key)) != wire.pack(self.metadata.get(key))):
                self.close()
                raise UserError(
                    f"{self.url} now serves another policy: its {brief(changed)} changed. Make a new client if that is "
                    "meant."
                )

    def _exchange(self, message: Any) -> Any:
        packed = None if message is None else wire.pack(message)
        with self._lock:
            if self._is_owed:  # only a new connection is sure not to bring that reply
                require(
                    not self.metadata.get("streams") or message.get("reset"),
                    "The last call was interrupted, and this policy remembers its episode. Call `reset` to go on.",
                )
                self.reconnect()
            try:
                self._is_owed = True
                if packed is not None:
                    self._connection.send(packed)
                reply = self._connection.recv(self.timeout)
            except (OSError, WebSocketException) as error:
                self.close()
                raise ServerUnreachable(f"{self.url} did not answer: {str(error) or type(error).__name__}.") from None
            self._is_owed = False
        if isinstance(reply, str):
            raise UserError(f"The server refused the observation: {reply}")
        return wire.unpack(reply)

    def infer(self, observation: Mapping[str, Any]) -> dict[str, Any]:
        message, images = dict(observation), observation.get("images")
        if self.jpeg_quality and isinstance(images, Mapping):
            message["images"] = {camera: _as_jpeg(frames, self.jpeg_quality) for camera, frames in images.items()}
        return self._exchange(message)

    def reset(self, seed: int | None = None) -> None:
        if "protocol_version" in self.metadata:  # openpi's server has no such message
            self._exchange({"reset": True, "seed": seed})

    def close(self) -> None:
        self._stack.close()
        self._is_owed = False

    def __enter__(self) -> "PolicyClient":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
