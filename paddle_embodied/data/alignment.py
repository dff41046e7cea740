"""Which frame of a video belongs to which row of an episode.

The metadata, the rows' timestamps and the video each say something about it. Where they agree on one answer it is used,
and otherwise the episode is refused with the counts that disagree.
"""

import collections
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from paddle_embodied.core.errors import UserError, brief, require
from paddle_embodied.data.video import VideoIndex

_STRAY_FRAMES = 2  # a recorder that stops its camera a moment late leaves this many
_CUT_RATIO = 3  # a change of scene is this many times any change between the frames around it

Place = tuple[int, int, int]  # an episode's first frame, the stated end of its span, and its rows


class Claim(NamedTuple):
    """What the metadata says about one episode's place in a video."""

    episode: int
    rows: int
    start: float | None  # seconds
    stop: float | None


@dataclass
class Spans:
    """Where the episodes of one video lie."""

    frames: dict[int, range] = field(default_factory=dict)
    faults: dict[int, str] = field(default_factory=dict)
    copy_of: dict[int, list[int]] = field(default_factory=dict)  # the other episodes that claim the very same frames
    overrunning: list[int] = field(default_factory=list)  # episodes whose frames the metadata counts and the file lacks
    unclaimed: int = 0  # frames of no episode
    surplus: int = 0  # frames after the last episode, or minus those that it lacks


def same_rate(first: float, second: float) -> bool:
    return abs(first / second - 1) < 0.02


def find_spans(video: VideoIndex, claims: Sequence[Claim], fps: float | None) -> Spans:
    spans = Spans()
    places: dict[Place, list[int]] = collections.defaultdict(list)
    bounds = _stated_bounds(video, claims, fps)
    for claim in claims:
        if claim.episode in bounds:
            places[(*bounds[claim.episode], claim.rows)].append(claim.episode)
        else:
            spans.faults[claim.episode] = (
                f"Episode {claim.episode} has no from_timestamp in {video.path}, which has {len(video)} frames for "
                f"the {sum(other.rows for other in claims)} rows of {len(claims)} episodes."
            )
    ordered = sorted(places)
    for place, following in itertools.zip_longest(ordered, ordered[1:]):
        start, stop, rows = place
        limit = min(following[0], len(video)) if following else len(video)
        if stop == start + rows - 1 and limit == start + rows:
            stop = limit  # some writers give the time of the last frame, not the time after it
        for episode in places[place]:
            spans.frames[episode] = range(start, min(stop, limit))
            spans.copy_of[episode] = [other for other in places[place] if other != episode]
            if start + rows > len(video):
                spans.faults[episode] = (
                    f"Episode {episode} needs frames {start} to {start + rows - 1} of {video.path}, which has "
                    f"{len(video)}. That leaves {max(0, len(video) - start)} frames for its {rows} rows."
                )
            elif stop < start + rows:
                spans.faults[episode] = (
                    f"Episode {episode} has {rows} rows, and its span in {video.path} has {max(0, stop - start)} "
                    f"frames ({video.fps:.4g} a second)."
                )
            is_faster = fps is not None and video.fps > fps and not same_rate(video.fps, fps)
            if stop > len(video) and (start + rows > len(video) or is_faster):
                spans.overrunning.append(episode)
    for first, second in _overlaps(ordered):
        message = (
            f"Episode {places[first][0]} has {first[2]} rows from frame {first[0]} of {video.path}, and episode "
            f"{places[second][0]} starts {second[0] - first[0]} frames later, at frame {second[0]}."
        )
        for episode in (*places[first], *places[second]):
            spans.faults.setdefault(episode, message)
    spans.unclaimed = len(video) - sum(map(len, set(spans.frames.values())))
    if ordered:
        start, stop, rows = ordered[-1]
        spans.surplus = len(video) - max(stop, start + rows)
    return spans


def _overlaps(ordered: Sequence[Place]) -> Iterator[tuple[Place, Place]]:
    """Each place that starts among the frames which an earlier one needs, with that earlier one."""
    furthest, furthest_end = None, 0
    for place in ordered:
        start, stop, rows = place
        if furthest and start < furthest_end:
            yield furthest, place
        if (end := min(stop, start + max(rows, 1))) > furthest_end:
            furthest, furthest_end = place, end


def _stated_bounds(video: VideoIndex, claims: Sequence[Claim], fps: float | None) -> dict[int, tuple[int, int]]:
    """Each episode's first frame and the one after its last. An episode whose place is unknown is left out."""
    if all(claim.start is None for claim in claims):
        if len(claims) == 1:
            return {claims[0].episode: (0, max(len(video), claims[0].rows))}
        if sum(claim.rows for claim in claims) != len(video):
            return {}
        ends = itertools.accumulate(claim.rows for claim in claims)
        return {claim.episode: (end - claim.rows, end) for claim, end in zip(claims, ends, strict=True)}
    starts = {claim: claim.start for claim in claims if claim.start is not None}
    rate = fps or video.fps
    # The times usually count from the first frame. In a video cut from a longer one, they may be its own timestamps.
    origin = video.first_time if abs(min(starts.values()) - video.first_time) < 0.5 / video.fps else 0.0
    end = max(claim.stop or start + claim.rows / rate for claim, start in starts.items()) - origin
    # A video may be marked with another rate than it was filmed at, while the metadata counts in the true rate.
    is_mislabelled = round(end * rate) == len(video) != video.position(end)

    def position(seconds: float) -> int:
        return max(0, round((seconds - origin) * rate)) if is_mislabelled else video.position(seconds - origin)

    return {
        claim.episode: (
            position(start),
            position(claim.stop) if claim.stop else max(len(video), position(start) + claim.rows),
        )
        for claim, start in starts.items()
    }


def shift_warning(video: VideoIndex, spans: Spans) -> str:
    needed = max(span.start for span in spans.frames.values())
    return (
        f"{video.path} has {len(video)} frames, too few for episodes {brief(spans.overrunning)}; the last starts at "
        f"frame {needed}. Unless the file was only cut short, its other episodes show frames that are not theirs."
    )


def misplaced_cut(frames: np.ndarray, stated: int) -> int | None:
    """Where the scene plainly changes among these frames, if that is not at the `stated` one."""
    small = frames[:, ::4, ::4].astype(np.int16)
    changes = np.abs(np.diff(small, axis=0)).mean(axis=(1, 2, 3))
    cut = int(changes.argmax())
    is_plain = len(changes) > 2 and changes[cut] > _CUT_RATIO * (np.delete(changes, cut).max() + 0.5)
    return cut + 1 if is_plain and cut + 1 != stated else None


def match_rows(
    video: VideoIndex, span: range, seconds: np.ndarray, counters: np.ndarray | None, fps: float | None, episode: int
) -> np.ndarray:
    """The frame of each row, for a span with more frames than rows. `seconds` and `counters` are the rows' own."""
    rows, period = len(seconds), 1 / video.fps
    shown = video.seconds(span)
    clock = seconds - _clock_origin(video, span, seconds, counters)
    nearest = np.minimum(np.searchsorted(shown, clock - 0.499 * period), len(span) - 1)
    error = np.abs(shown[nearest] - clock).max() / period
    is_possible = error <= 0.51 and bool(np.all(np.diff(nearest) > 0))
    frames_a_row = len(span) / rows
    ends_together = len(span) - rows > _STRAY_FRAMES and len(span) - nearest[-1] <= np.ceil(frames_a_row) + 1
    counts = f"Episode {episode} has {rows} rows, and its span in {video.path} has {len(span)} frames"
    if is_possible and (error < 0.1 or ends_together):
        matched = nearest
    elif len(span) - rows <= _STRAY_FRAMES or same_rate(video.fps, fps or video.fps):
        matched = np.arange(rows)
        gaps = np.flatnonzero(np.diff(shown[:rows]) > 1.75 * period)
        require(not len(gaps), f"{counts}. The video lacks frames after its frames {brief(gaps)}.")
    else:
        raise UserError(f"{counts}. The rows come at {fps:.4g} a second and the video at {video.fps:.4g}.")
    if counters is not None and np.array_equal(matched, np.arange(rows)):
        skips = np.flatnonzero(np.diff(counters) > 1)
        require(not len(skips), f"{counts}. Its frame_index skips after rows {brief(skips)} and its timestamps do not.")
    return span.start + matched


def _clock_origin(video: VideoIndex, span: range, seconds: np.ndarray, counters: np.ndarray | None) -> float:
    """The timestamp that the span's first frame has on the rows' clock."""
    first, half_frame = float(seconds[0]), 0.5 / video.fps
    step = float(np.median(np.diff(seconds))) if len(seconds) > 1 else 1 / video.fps
    is_a_row_late = first < 1.5 * step and (counters is None or counters[0] == 0)
    counts_through_the_file = abs(first - video.seconds(range(span.start + 1))[-1]) < half_frame
    is_wall_clock = not 0 <= first <= video.seconds(span)[-1]
    # Otherwise a late first timestamp means that the first rows were trimmed, and the video was not.
    return first if is_a_row_late or counts_through_the_file or is_wall_clock else 0.0
