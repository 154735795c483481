"""Reading a camera or a network stream in real time, with frames dropped instead of queued."""

import dataclasses
import sys
import threading
import time
from collections.abc import Generator
from contextlib import suppress
from fractions import Fraction
from typing import Any

import av

from centernet2.data.intensity import IntensityRange
from centernet2.errors import DataError
from centernet2.inference.frame import Frame, FrameTiming
from centernet2.inference.sources import Source
from centernet2.inference.video import (
    convert_frame,
    decode_video,
    get_timing,
    get_video_stream,
    open_video,
)
from centernet2.utils.logging import logger
from centernet2.utils.signals import get_stop_signals, handle_signals

_OPEN_TIMEOUT_SECONDS, _READ_TIMEOUT_SECONDS = 15.0, 10.0
_MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS = 0.25, 4.0
_POLL_SECONDS = 0.1
_TIME_BASE = Fraction(1, 1000)


def read_stream(source: Source, intensity_range: IntensityRange) -> Generator[Frame, None, None]:
    """Yield the newest frame of a live `source` at each request, until Ctrl-C or SIGTERM.

    A frame's index counts the dropped frames too, and its time is that of its arrival. A URL with
    a known duration or size is a file, of which every frame is yielded.

    Raises:
        DataError: the first connection failed. Later ones are retried indefinitely.
    """
    container = _connect(source)
    if container.duration or (container.size and container.format.name not in ("hls", "dash")):
        with container:
            yield from decode_video(container, intensity_range)
        return
    logger.info(f"Reading {source.label}. Press Ctrl-C to stop.")
    reader = _LiveReader(source, container)
    reader.start()
    try:
        with handle_signals(get_stop_signals(), lambda *_: reader.stop()):
            while (frame := reader.take_frame(intensity_range)) is not None:
                yield frame
    finally:
        reader.stop()
        reader.join(1.0)  # A stalled read ends only at its timeout.


def _connect(source: Source) -> Any:
    address = str(source.address)
    if "://" in address:
        options = {"analyzeduration": "500000"}  # Microseconds, instead of five seconds.
        if address.lower().startswith("rtsp"):
            options["rtsp_transport"] = "tcp"  # UDP loses packets when the decoder is descheduled.
        timeout = _OPEN_TIMEOUT_SECONDS, _READ_TIMEOUT_SECONDS
        return open_video(address, options, timeout=timeout)
    if sys.platform == "darwin":
        return open_video(address, {"framerate": "30"}, format="avfoundation")
    return open_video(f"/dev/video{address}" if address.isdigit() else address, format="v4l2")


class _LiveReader(threading.Thread):
    """Decodes `container` as fast as it arrives, keeps one frame, and reconnects to `source`."""

    def __init__(self, source: Source, container: Any) -> None:
        super().__init__(daemon=True)
        self._source, self._container = source, container
        self._condition = threading.Condition()
        self._newest: tuple[av.VideoFrame, int, FrameTiming] | None = None
        self._error: Exception | None = None
        self._frame_count = 0
        self._start_time: float | None = None
        self._should_stop = False

    def stop(self) -> None:
        """Request the end. This takes no lock, so that a signal handler may call it."""
        self._should_stop = True

    def take_frame(self, intensity_range: IntensityRange) -> Frame | None:
        """Wait for a frame that has not been taken. Return None after `stop`."""
        with self._condition:
            while self._newest is None and not self._should_stop:
                self._condition.wait(_POLL_SECONDS)
            newest, self._newest = self._newest, None
        if self._error is not None:
            raise self._error
        if newest is None or self._should_stop:
            return None
        return Frame(convert_frame(newest[0], intensity_range), *newest[1:])

    def run(self) -> None:
        try:
            while self._container is not None:
                with self._container, suppress(av.FFmpegError):
                    self._decode_frames()
                self._container = self._reconnect()
        except Exception as error:
            self._error = error
            self.stop()

    def _decode_frames(self) -> None:
        stream = get_video_stream(self._container)
        for packet in self._container.demux(stream):
            if self._should_stop:
                return
            # Until the next keyframe, packets that follow a loss or a connection are invalid.
            with suppress(av.InvalidDataError):
                for frame in packet.decode():
                    self._publish_frame(stream, frame)

    def _publish_frame(self, stream: Any, frame: av.VideoFrame) -> None:
        now = time.monotonic()
        self._start_time = now if self._start_time is None else self._start_time
        seconds = round((now - self._start_time) / _TIME_BASE) * _TIME_BASE
        timing = get_timing(stream, seconds, frame.rotation)
        with self._condition:
            self._newest = (
                frame,
                self._frame_count,
                dataclasses.replace(timing, time_base=_TIME_BASE),
            )
            self._condition.notify()
        self._frame_count += 1

    def _reconnect(self) -> Any:
        """Return a new container, with exponential backoff, or None after `stop`."""
        if not self._should_stop:
            logger.warning(f"Lost the connection to {self._source.label}. Reconnecting...")
        delay = _MIN_RETRY_SECONDS
        while not self._should_stop:
            time.sleep(delay)
            with suppress(DataError):
                return None if self._should_stop else _connect(self._source)
            delay = min(2 * delay, _MAX_RETRY_SECONDS)
        return None
