"""Writing the results of `predict` in background threads.

A thread pool draws and encodes. A single thread writes, so that files keep their order and Ctrl-C
never interrupts a write. A frame's record is cached only after its files are in their final paths.
"""

import signal
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import cv2
import numpy as np
from detectron2.structures import Instances

from centernet2.classes import Classes
from centernet2.inference.frame import Frame
from centernet2.inference.frame_records import CACHE_NAME, FrameRecord, pack_instances
from centernet2.inference.prefetch import DECODER_THREADS, BoundedFutureQueue
from centernet2.inference.result_tables import ResultTables
from centernet2.inference.results import build_records
from centernet2.inference.sources import Source
from centernet2.utils.progress_cache import append_record
from centernet2.utils.signals import handle_signals
from centernet2.visualization.draw import draw_instances

if TYPE_CHECKING:
    from centernet2.inference.video import VideoWriter

_MAX_JPEG_SIDE, _MAX_VIDEO_SIDE = 65_500, 8190


@dataclass(frozen=True)
class OutputPaths:
    """Where `PredictionWriter` writes.

    Attributes:
        progress: the progress directory, which also holds incomplete files.
        pictures: the directory of visualizations, or None for none.
        frames: the directory of the extracted frames that labels refer to, or None for none.
        extracts_empty_frames: also extract the frames without detections.
    """

    progress: Path
    pictures: Path | None
    frames: Path | None
    extracts_empty_frames: bool


class _RenderedFrame(NamedTuple):
    """A frame's record, its encoded images by path, and its visualization if it is in a video."""

    record: FrameRecord
    files: dict[Path, np.ndarray]
    video_pixels: np.ndarray | None


class PredictionWriter:
    """Writes each frame's record, table rows and visualization, in order.

    Args:
        sources: all sources of the job, including finished ones.
    """

    def __init__(
        self, paths: OutputPaths, tables: ResultTables, classes: Classes, sources: Sequence[Source]
    ) -> None:
        self._paths, self._tables, self._classes = paths, tables, classes
        self._source_names = {path for item in sources for path in (item.name, *item.name.parents)}
        self._versions = {source: source.get_version() for source in sources}
        self._cache_file = (paths.progress / CACHE_NAME).open("ab")
        self._render_pool = ThreadPoolExecutor(DECODER_THREADS)
        self._write_pool = ThreadPoolExecutor(1)
        # Queued frames would add to the latency of a stream.
        queue_length = 1 if sources[0].address else 2 * DECODER_THREADS
        self._pending_writes = BoundedFutureQueue[None](queue_length)
        self._video: tuple[VideoWriter, Path, Path] | None = None
        self._has_failed = False

    def add_frame(
        self,
        source: Source,
        frame: Frame,
        instances: Instances,
        model_output: Instances,
        is_cached: bool = False,
    ) -> None:
        """Queue `frame`. Blocks while the queue is full, and re-raises earlier write errors.

        Args:
            source, frame: the input.
            instances: the detections to report.
            model_output: the detections before tracking.
            is_cached: the frame's record and rows exist, so only its images are written.
        """
        rendered = self._render_pool.submit(self._render, source, frame, instances, model_output)
        self._submit(
            lambda: self._write_frame(source, frame, rendered.result(), is_cached),
            frame.pixels.size // 3,
        )

    def end_source(self, source: Source, error: str | None) -> None:
        """Queue the end of a sequence or of an unreadable image."""

        def write_end() -> None:
            self._close_video()
            record = FrameRecord(source.label, self._versions[source], is_last=True, error=error)
            append_record(self._cache_file, record.encode())

        self._submit(write_end)

    def close(self) -> None:
        """Write all queued frames. A second Ctrl-C would leave the video unplayable."""
        with handle_signals([signal.SIGINT], lambda *_: None), self._cache_file:
            self._render_pool.shutdown()
            self._write_pool.shutdown()
            try:
                list(self._pending_writes.drain())
            finally:
                self._close_video()

    def _submit(self, write: Callable[[], None], pixel_count: int = 0) -> None:
        def write_unless_failed() -> None:
            # A record that followed a failed one would hide the gap from a resumed job.
            if not self._has_failed:
                self._has_failed = True
                write()
                self._has_failed = False

        self._pending_writes.add(self._write_pool.submit(write_unless_failed), pixel_count)
        list(self._pending_writes.pop_excess())

    def _render(
        self, source: Source, frame: Frame, instances: Instances, model_output: Instances
    ) -> _RenderedFrame:
        is_sequence, paths = frame.index is not None, self._paths
        record = FrameRecord(
            source.label,
            self._versions[source],
            frame.index,
            round(float(frame.timing.seconds), 3) if frame.timing else None,
            frame.model_input.shape,
            build_records(instances, self._classes),
            instances=pack_instances(model_output) if is_sequence and not source.address else None,
            is_last=not is_sequence,
        )
        files, video_pixels = {}, None
        frame_stem = source.name / f"{source.name.stem}-{frame.index or 0:06d}"
        if is_sequence and paths.frames and (len(instances) or paths.extracts_empty_frames):
            suffix = ".jpg" if frame.timing else ".png"
            record.label_image = f"{frame_stem}{suffix}"
            files[paths.frames / record.label_image] = _encode_image(frame.pixels, suffix, 95)
        if paths.pictures:
            pixels = draw_instances(frame.pixels, instances, self._classes.names)
            if frame.timing:
                video_pixels = _limit_size(pixels, _MAX_VIDEO_SIDE)
            else:
                name = f"{frame_stem}.jpg" if is_sequence else self._get_name(source, ".jpg")
                pixels = _limit_size(pixels, _MAX_JPEG_SIDE)
                files[paths.pictures / name] = _encode_image(pixels, ".jpg", 90)
        return _RenderedFrame(record, files, video_pixels)

    def _write_frame(
        self, source: Source, frame: Frame, rendered: _RenderedFrame, is_cached: bool
    ) -> None:
        temporary_path = self._paths.progress / "image.partial"
        for path, content in rendered.files.items():
            temporary_path.write_bytes(content.data)
            _move_file(temporary_path, path)
        if not is_cached:
            append_record(self._cache_file, rendered.record.encode())
            self._tables.append(rendered.record)
        if rendered.video_pixels is not None and frame.timing:
            self._open_video(source).write(rendered.video_pixels, frame.timing)

    def _open_video(self, source: Source) -> "VideoWriter":
        if self._video is None:
            from centernet2.inference.video import VideoWriter

            assert self._paths.pictures is not None
            path = self._paths.pictures / self._get_name(source, ".mp4")
            # A stream cannot be read again, so its video is playable from the start.
            temporary_path = path if source.address else self._paths.progress / "video.partial"
            temporary_path.parent.mkdir(exist_ok=True)
            self._video = VideoWriter(temporary_path, bool(source.address)), temporary_path, path
        return self._video[0]

    def _close_video(self) -> None:
        if self._video is not None:
            (video, temporary_path, path), self._video = self._video, None
            video.close()
            _move_file(temporary_path, path)

    def _get_name(self, source: Source, suffix: str) -> Path:
        """`a.jpg` keeps its name and `a.png` becomes `a.png.jpg`, unless that is another source."""
        name = source.name
        while name.suffix != suffix or (name != source.name and name in self._source_names):
            name = name.with_name(name.name + suffix)
        return name


def _move_file(path: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    path.replace(destination)


def _encode_image(pixels: np.ndarray, suffix: str, jpeg_quality: int) -> Any:
    parameters = [cv2.IMWRITE_JPEG_QUALITY, jpeg_quality] if suffix == ".jpg" else []
    return cv2.imencode(suffix, pixels, parameters)[1]


def _limit_size(pixels: np.ndarray, max_side: int) -> np.ndarray:
    if (scale := max_side / max(pixels.shape)) >= 1:
        return pixels
    size = [max(int(value * scale), 1) for value in pixels.shape[1::-1]]
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
