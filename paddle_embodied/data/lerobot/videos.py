"""The videos of a LeRobot dataset: which file and which frames an episode's rows belong to."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from paddle_embodied.core.errors import UserError, require
from paddle_embodied.data import alignment
from paddle_embodied.data.handles import LruCache, OpenFiles
from paddle_embodied.data.lerobot.metadata import Metadata
from paddle_embodied.data.reader import EXAMPLE
from paddle_embodied.data.video import Video, VideoIndex

_MOST_SHIFT = 100  # frames that are decoded to look for an episode's true start
_END_FRAMES = 8


class RowClock(NamedTuple):
    seconds: np.ndarray
    counters: np.ndarray | None  # frame_index


class Rows(NamedTuple):
    """What `Videos` may ask about the episodes' rows."""

    clock: Callable[[int], RowClock]
    are_equal: Callable[[int, int], bool]


class Videos:
    def __init__(self, metadata: Metadata) -> None:
        self.metadata = metadata
        self.chosen = set(metadata.episodes)
        self._decoders, self._files, self._clips = OpenFiles(), LruCache(1024), LruCache(1024)
        self._cuts_checked: set[tuple[int, str]] = set()
        self._sharing: dict[str, dict[tuple[int, int], list[int]]] = {}  # camera -> file numbers -> episodes

    def _episodes_in_file(self, episode: int, camera: str) -> list[int]:
        metadata = self.metadata
        if metadata.video_path.is_per_episode:
            return [episode]
        if camera not in self._sharing:
            self._sharing[camera] = collections.defaultdict(list)
            for other in metadata.episodes:
                self._sharing[camera][metadata.file_numbers(other, camera)].append(other)
        return self._sharing[camera][metadata.file_numbers(episode, camera)]

    def _spans(self, episode: int, camera: str) -> tuple[VideoIndex, alignment.Spans]:
        file = self.metadata.file(episode, camera)

        def find() -> tuple[VideoIndex, alignment.Spans]:
            claims = []
            for other in self._episodes_in_file(episode, camera):
                row = self.metadata.episodes[other]
                start, stop = (row.get(f"videos/{camera}/{end}_timestamp") for end in ("from", "to"))
                claims.append(alignment.Claim(other, row["length"], start, stop))
            video = VideoIndex(file)
            return video, alignment.find_spans(video, claims, self.metadata.fps)

        video, spans = self._files.get((file, camera), find)
        require(
            episode in spans.frames or episode in spans.faults,
            f"The video_path of info.json gives episode {episode} the file of another, {file}.",
        )
        return video, spans

    def clip(self, episode: int, camera: str, rows: Rows) -> tuple[VideoIndex, np.ndarray]:
        """The video, and the position in it of each row's frame."""
        video, spans = self._spans(episode, camera)
        return video, self._clips.get((episode, camera), lambda: self._match(episode, camera, video, spans, rows))

    def _match(self, episode: int, camera: str, video: VideoIndex, spans: alignment.Spans, rows: Rows) -> np.ndarray:
        if episode in spans.faults:
            raise UserError(spans.faults[episode])
        if self.chosen.intersection(spans.overrunning):
            raise UserError(
                f"{alignment.shift_warning(video, spans)} If it was, leave out only the episodes that it lacks."
            )
        span, length = spans.frames[episode], self.metadata.episodes[episode]["length"]
        # Comparing with one other is enough to refuse every episode of a set that is not all copies.
        for other in spans.copy_of[episode][:1]:
            require(
                rows.are_equal(episode, other),
                f"Episodes {min(episode, other)} and {max(episode, other)} have different rows, and both claim "
                f"frames {span.start} to {span.stop - 1} of {video.path}.",
            )
        if (episode, camera) not in self._cuts_checked:
            if 0 < abs(spans.surplus) <= _MOST_SHIFT:
                self._check_cuts(episode, video, spans)
            if spans.unclaimed:
                self._check_ends(episode, video, spans)
            self._cuts_checked.add((episode, camera))
        if len(span) == length:
            return np.array(span)
        positions = alignment.match_rows(video, span, *rows.clock(episode), self.metadata.fps, episode)
        if positions[-1] - positions[0] == length - 1:
            require(
                not self._always_films_a_multiple(episode, camera),
                f"Episode {episode} has {length} rows, and its span in {video.path} has {len(span)} frames. That is "
                f"a whole number a row, so the camera ran faster than the {video.fps:.4g} a second that its video is "
                "marked with. Mark the videos with their true rate.",
            )
        return positions

    def _check_cuts(self, episode: int, video: VideoIndex, spans: alignment.Spans) -> None:
        """The file is longer or shorter than its episodes, and only the pictures can tell where the difference is."""
        span, starts = spans.frames[episode], {other.start for other in spans.frames.values()}
        # Frames too many in an episode shift only the later ones. With frames too few, its own end is wrong too.
        boundaries = [span.start] if spans.surplus > 0 else [span.start, span.stop]
        for boundary in boundaries:
            # A file's first frames are often dark, so a cut there counts only where it explains the whole surplus.
            if boundary not in starts or (boundary == 0 and spans.surplus < 3):
                continue
            # Not as far as another episode's start, which is a change of scene too.
            earlier = max((start for start in starts if start < boundary), default=0)
            later = min((start for start in starts if start > boundary), default=len(video))
            first = max(boundary + min(0, spans.surplus) - 3, earlier)
            end = min(boundary + max(0, spans.surplus) + 3, later + min(0, spans.surplus), len(video))
            if end - first < 2:
                continue
            cut = alignment.misplaced_cut(self._decode(video, range(first, end)), boundary - first)
            # At the first episode's stated end, a cut is where it belongs.
            if cut is not None and (boundary or cut == spans.surplus != span.stop):
                raise UserError(
                    f"{video.path} has {len(video)} frames, and its episodes should have {len(video) - spans.surplus}. "
                    f"Episode {episode} should start or end at frame {boundary}, but the cut is at {first + cut}."
                )

    def _check_ends(self, episode: int, video: VideoIndex, spans: alignment.Spans) -> None:
        """Beside frames of no episode, a span can be out of place without overlapping another."""
        span, others = spans.frames[episode], spans.frames.values()
        ends = []
        if span.start > 0 and span.start not in {other.stop for other in others}:
            ends.append(span[-_END_FRAMES:])
        if span.start > 0 and span.stop < len(video) and span.stop not in {other.start for other in others}:
            ends.append(span[:_END_FRAMES])
        for frames in ends:
            cut = alignment.misplaced_cut(self._decode(video, frames), 0) if len(frames) > 1 else None
            if cut is not None:
                raise UserError(
                    f"Episode {episode} is given frames {span.start} to {span.stop - 1} of {video.path}, but there is "
                    f"a cut to another scene at frame {frames[cut]}."
                )

    def _always_films_a_multiple(self, episode: int, camera: str) -> bool:
        """Whether it has a whole number of frames a row, unless most other episodes have about one."""

        def frames_and_rows(other: int) -> tuple[int, int]:
            return len(self._spans(other, camera)[1].frames.get(other, ())), self.metadata.episodes[other]["length"]

        frames, rows = frames_and_rows(episode)
        multiple = round(frames / rows)
        if rows <= 4 or multiple < 2 or abs(frames - multiple * rows) >= multiple:
            return False
        counts = []
        for other in itertools.islice((other for other in self.metadata.episodes if other != episode), 4):
            with contextlib.suppress(UserError):  # it is reported as that episode's own fault
                counts.append(frames_and_rows(other))
        return 2 * sum(rows <= frames < 1.5 * rows for frames, rows in counts) <= len(counts)

    def _decode(self, video: VideoIndex, positions: Sequence[int]) -> np.ndarray:
        with self._decoders.use(video.path, lambda: Video(video.path, video)) as decoder:
            return decoder.read(positions)

    def frames(self, episode: int, camera: str, indices: Sequence[int], rows: Rows) -> np.ndarray:
        video, positions = self.clip(episode, camera, rows)
        return self._decode(video, positions[list(indices)].tolist())

    def warnings(self, episode: int, camera: str, rows: Rows) -> list[str]:
        """About an episode that can be read."""
        video, positions = self.clip(episode, camera, rows)
        spans, fps, found = self._spans(episode, camera)[1], self.metadata.fps, []
        span = spans.frames[episode]
        counts = f"{EXAMPLE}episode {episode} has {len(positions)} rows and {len(span)} frames."
        if positions[-1] != span.start + len(positions) - 1:
            found.append(f"{camera} has more frames than rows, so each row takes the frame at its timestamp.{counts}")
        elif len(span) > len(positions):
            found.append(f"{camera} has more frames than rows, and those after the last row are not used.{counts}")
        elif fps and len(span) > 1 and not alignment.same_rate(video.fps, fps):
            found.append(
                f"{camera} has a frame for each row, but its video is marked with another rate than info.json's "
                f"{fps:g} a second. data.fps sets the true one.{EXAMPLE}{video.path} has {video.fps:.4g}."
            )
        elif np.any(np.diff(video.seconds(span)) > 1.75 / video.fps):
            found.append(f"{camera} has a frame for each row, but pauses between some. Frames are read by position.")
        if spans.overrunning:
            found.append(alignment.shift_warning(video, spans))
        elif spans.unclaimed and not spans.faults:
            found.append(
                f"{camera} has frames that the episode table gives to no episode. If they were filmed within an "
                "episode, the later ones show frames that are not theirs: look at `inspect --preview`."
                f"{EXAMPLE}{video.path} has {len(video)} frames, and its episodes have {len(video) - spans.unclaimed}."
            )
        if video.holds_depth:
            found.append(f"{camera} is a depth map, and is cut to 8-bit grey. data.cameras can leave it out.")
        return found
