"""Multi-object tracking with the ByteTrack of the optional `trackers` package."""

import itertools

import numpy as np
import torch
from detectron2.structures import Instances
from torch import Tensor

from centernet2.inference.frame import FrameTiming
from centernet2.utils.optional_imports import import_optional

LOW_SCORE_THRESHOLD = 0.1
"""Detections above this score can continue a track, though they are not reported."""

_PAGE_RATE = 30.0


class ObjectTracker:
    """Assigns track ids in one video. Classes are ignored, so a misclassification splits no track.

    Args:
        thresholds: [K], the per-class scores above which a detection is reported.
        timing: of the first frame, or None for pages, which have no timestamps.
    """

    def __init__(self, thresholds: Tensor, timing: FrameTiming | None) -> None:
        self._thresholds, self._rate = thresholds, float(timing.rate) if timing else _PAGE_RATE
        self._tracker = import_optional("trackers", "track").ByteTrackTracker(
            # In 30ths of a second: one second, or three frames of a time-lapse.
            lost_track_buffer=round(30 * max(1, 3 / self._rate)),
            frame_rate=self._rate,
            track_activation_threshold=0.5,
            high_conf_det_threshold=0.5,
        )
        self._track_ids = itertools.count(1)
        self._previous_seconds: float | None = None
        self._elapsed_seconds = 0.0

    def update(self, instances: Instances, timing: FrameTiming | None) -> Instances:
        """Return those of a frame's `instances` that exceed the thresholds, with `track_ids`."""
        is_reported = instances.scores > self._thresholds[instances.pred_classes]
        detections = import_optional("supervision", "track").Detections(
            instances.pred_boxes.tensor.double().numpy(),
            # ByteTrack has one threshold, and uses a confidence only to compare it with that.
            confidence=is_reported.double().numpy(),
            data={"index": np.arange(len(instances))},
        )
        tracked = self._tracker.update(detections, timestamp=self._advance_clock(timing))
        track_ids = np.full(len(instances), -1)
        if len(tracked):
            track_ids[tracked.data["index"]] = tracked.tracker_id
            # ByteTrack assigns an id only at the second detection, which would leave the first
            # without one. It appends new tracks in the order of their detections.
            new_tracks = [track for track in self._tracker.tracks if track.tracker_id < 0]
            indices = tracked.data["index"][(tracked.tracker_id < 0) & (tracked.confidence > 0)]
            for track, index in zip(new_tracks, indices, strict=True):
                track_ids[index] = track.tracker_id = next(self._track_ids)
        reported = instances[is_reported]
        reported.track_ids = torch.from_numpy(track_ids)[is_reported]
        return reported

    def _advance_clock(self, timing: FrameTiming | None) -> float:
        """Return a strictly increasing time, even if the video's timestamps restart."""
        seconds = float(timing.seconds) if timing else 0.0
        step = 0.0 if self._previous_seconds is None else seconds - self._previous_seconds
        self._previous_seconds = seconds
        self._elapsed_seconds += step if step > 0 else 1 / self._rate
        return self._elapsed_seconds
