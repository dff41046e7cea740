"""Finds, identifies and loads a family's frozen encoders."""

import collections
import dataclasses
import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from paddle_embodied.checkpoint.exporting import MODEL_FILE, own_tensors, save_tensors, upstream_tensors
from paddle_embodied.checkpoint.matching import Matched
from paddle_embodied.checkpoint.weights import open_weights
from paddle_embodied.core.encoders import Pending
from paddle_embodied.core.errors import UserError, require
from paddle_embodied.core.files import cache_root, check_version, digest, read_json, stamp, write_json
from paddle_embodied.core.hub import locate
from paddle_embodied.core.model import Model
from paddle_embodied.core.sample import seeded
from paddle_embodied.core.weights import LazyTensor, Upstream
from paddle_embodied.data.feature_cache import FeatureCache

if TYPE_CHECKING:
    from paddle_embodied.api.placing import Placement

FORMAT_VERSION = 1
RECORD = "encoders.json"
MEMO_BYTES = 1 << 28  # recent features stay in memory, since prompts recur and small datasets come round again
_MOST_DRAWN = 1 << 22  # values of a stand-in weight. A larger one repeats one row, or umT5 would take minutes


class Encoders(Mapping[str, Any]):
    """Each encoder's layer by name, loaded when it is first asked for.

    With `saved`, one of our checkpoints or exports, they are the encoders that it was trained with. Without a
    `placement` they are for a training run of that `dtype`, which on a CPU leaves them float32.
    """

    def __init__(
        self, model: Model, saved: Path | None = None, placement: "Placement | None" = None, dtype: str = "float32"
    ) -> None:
        self.described, self.saved, self._placement = dict(model.encoders), saved, placement
        self._dtype = dtype
        self._records = _read_records(saved) if saved and self.described else {}
        self._layers: dict[str, Any] = {}
        self._memo: collections.OrderedDict[tuple[str, str], np.ndarray] = collections.OrderedDict()
        self._memo_bytes = 0
        self._is_served, self._lent = placement is not None, set[str]()

    def __iter__(self) -> Iterator[str]:
        return iter(self.described)

    def __len__(self) -> int:
        return len(self.described)

    def __contains__(self, name: object) -> bool:
        return name in self.described

    def __getitem__(self, name: str) -> Any:
        """Whoever takes a served policy's encoder may write to its weights, so its features are no longer reused."""
        if self._is_served:
            self._lent.add(name)
        return self._layer(name)

    def _layer(self, name: str) -> Any:
        if name not in self._layers:
            layer, read = self._open(name)
            self.placement.fill(layer, read, on_host=self._is_served and self.described[name].is_seldom_needed)
            for parameter in layer.parameters():
                parameter.stop_gradient = True
            self._layers[name] = layer
        return self._layers[name]

    @property
    def placement(self) -> "Placement":
        from paddle_embodied.api.placing import Placement

        if self._placement is None:
            found = Placement.choose()
            self._placement = found if self._dtype == "bfloat16" else Placement(found.device, "float32")
        return self._placement

    def load(self) -> None:
        """Loads them all now, so that a fault in their files shows at once."""
        for name in self:
            self._layer(name)

    def features(self, pending: Pending) -> np.ndarray:
        return self.features_of([pending])[0]

    def features_of(self, wanted: Sequence[Pending]) -> list[np.ndarray]:
        inputs = {(item.encoder, item.key): item.inputs for item in wanted}
        found = {key: self._memo[key] for key in inputs if key in self._memo and key[0] not in self._lent}
        for name in self:
            new = {key: inputs[key] for key in inputs if key[0] == name and key not in found}
            found |= zip(new, self._encode(name, list(new.values())) if new else (), strict=True)
        for key, features in found.items():
            self._memo_bytes += 0 if key in self._memo else features.nbytes
            self._memo[key] = features
            self._memo.move_to_end(key)
        while self._memo_bytes > MEMO_BYTES:
            self._memo_bytes -= self._memo.popitem(last=False)[1].nbytes
        return [found[item.encoder, item.key] for item in wanted]

    def _encode(self, name: str, inputs: list[np.ndarray]) -> list[np.ndarray]:
        """A CPU gains nothing from a batch, and one input at a time gives the very bits that a cache holds."""
        import paddle

        encoder, layer = self.described[name], self._layer(name)
        with paddle.no_grad(), self.placement.computing():
            if self.placement.device.is_accelerator:
                encoded = list(encoder.encode_batch(layer, inputs))  # all launched before the host waits for one
            else:
                encoded = [encoder.encode(layer, item) for item in inputs]
            return [np.ascontiguousarray(item.astype("float32").contiguous().cpu().numpy()) for item in encoded]

    def forget(self) -> None:
        """Drops the recent features."""
        self._memo.clear()
        self._memo_bytes = 0

    def cache(self, folder: str) -> FeatureCache:
        identities = {
            name: digest(FORMAT_VERSION, type(encoder).__name__, encoder.size, self._record(name)["sha256"])
            for name, encoder in self.described.items()
        }
        return FeatureCache(Path(folder).expanduser().resolve(), identities)

    def locate_as_in(self, saved: Path) -> None:
        """A relative path that leads nowhere from this folder is taken as a checkpoint recorded it."""
        for name, record in (_read_records(saved) if self.described else {}).items():
            if (source := self.described[name].weights) and not Path(source).expanduser().exists():
                self.described[name] = dataclasses.replace(self.described[name], weights=record["weights"])

    def changed_since(self, saved: Path) -> list[str]:
        """The encoders whose weights are not those that a checkpoint or export was trained with."""
        earlier = _read_records(saved) if self.described else {}
        return [name for name in self if earlier.get(name, {}).get("sha256") != self._record(name)["sha256"]]

    def describe(self, folder: Path) -> None:
        """Notes where the weights are, and their hash."""
        if self.described:
            records = {name: self._record(name) for name in self}
            write_json(folder / RECORD, {"format_version": FORMAT_VERSION, "encoders": records})

    def export(self, folder: Path) -> None:
        """Writes the weights too, so that the folder serves on its own."""
        self.describe(folder)
        for name in self:
            save_tensors(folder / "encoders" / name / MODEL_FILE, self.tensors(name), sharded=True)

    def tensors(self, name: str, upstream: bool = False) -> dict[str, LazyTensor]:
        """An encoder's weights, under our names or its authors'."""
        layer, read = self._open(name)
        own = own_tensors({path: parameter.shape for path, parameter in layer.named_parameters()}, read)
        return upstream_tensors(own, self.described[name].weight_map(layer)) if upstream else own

    def _record(self, name: str) -> dict[str, Any]:
        if name not in self._records:
            source = self.described[name].weights
            path = _find(source, name) if source else None
            is_local = source and Path(source).expanduser().exists()
            self._records[name] = {"weights": str(path) if is_local else source, "sha256": path and _hash(path)}
        return self._records[name]

    def _open(self, name: str) -> tuple[Any, Callable[[str], np.ndarray]]:
        """The layer with no memory behind its parameters, and what reads each of them."""
        import paddle

        encoder, record = self.described[name], self._record(name)
        with paddle.LazyGuard():
            layer = encoder.build()
        mapping, shapes = encoder.weight_map(layer), {path: item.shape for path, item in layer.named_parameters()}
        carried = self.saved / "encoders" / name if self.saved else None
        if carried and carried.is_dir():
            matched = Matched(open_weights(carried), shapes, mapping, native=True, whole=True)
        elif record["weights"] is None:
            return layer, lambda path: _stand_in(path, mapping.tensors[path], shapes[path])
        else:
            source = _find(record["weights"], name)
            require(
                _hash(source) == record["sha256"],
                f"{source} has changed since the policy was trained with it as its '{name}' encoder. Restore it.",
            )
            matched = Matched(open_weights(source), shapes, mapping, native=False, whole=True)
        return layer, lambda path: np.asarray(matched.read(path))


def _read_records(folder: Path) -> dict[str, dict[str, Any]]:
    values = read_json(folder / RECORD)
    try:
        check_version(values["format_version"], FORMAT_VERSION, folder / RECORD)
        return {name: {key: item[key] for key in ("weights", "sha256")} for name, item in values["encoders"].items()}
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{folder / RECORD} is damaged ({error!r}).") from None


def _find(source: str, name: str) -> Path:
    """A local path, or `owner/name/path` on the hub, of which only that path is downloaded."""
    return locate(source, f"'{name}' encoder's weights file")


def _hash(path: Path) -> str:
    """Of the contents of a file, or of the files in a folder. They are read again only after they change."""
    files = [path] if path.is_file() else sorted(file for file in path.iterdir() if file.is_file())
    note = cache_root() / "hashes" / f"{digest(*map(stamp, files))}.json"
    if note.exists():
        return str(read_json(note))
    whole = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            whole.update(hashlib.file_digest(stream, "sha256").digest())
    write_json(note, whole.hexdigest())
    return whole.hexdigest()


def _stand_in(name: str, upstream: Upstream, shape: list[int]) -> np.ndarray:
    """A weight that depends on its name alone and keeps the scale of its input, for an encoder without files."""
    if sum(size > 1 for size in upstream.shape) <= 1:
        return np.full(shape, not name.endswith("bias"), np.float32)
    drawn = shape if math.prod(shape) <= _MOST_DRAWN else shape[1:]
    values = seeded(name).standard_normal(drawn, np.float32) * np.float32(math.prod(upstream.shape[1:]) ** -0.5)
    return np.broadcast_to(values, shape)
