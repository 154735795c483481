"""Decoding and encoding video with PyAV. Import it lazily: images do not need FFmpeg."""

import math
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
from av.video.reformatter import Colorspace

from centernet2.data.image_io import BgrImage, read_image
from centernet2.data.intensity import IntensityRange
from centernet2.errors import DataError
from centernet2.inference.frame import Frame, FrameTiming

_DEFAULT_RATE = Fraction(25)
# A container's duration may be rounded, or include the padding of its audio.
_DURATION_TOLERANCE_SECONDS = 0.25
_BT709, _LIMITED_RANGE = 1, 1  # FFmpeg's values, for the color tags.


def open_video(location: Path | str, options: dict[str, str] | None = None, **kwargs: Any) -> Any:
    """Return the input container of a file or URL. `options` are FFmpeg's, `kwargs` PyAV's.

    Raises:
        DataError: it cannot be opened or has no video. The message omits `location`, since a URL
            may contain a password.
    """
    try:
        # Without this flag, AVI's timestamps count the chunks that were read, and ignore lost ones.
        options = {"fflags": "+sortdts"} | (options or {})
        container = av.open(location, container_options=options, **kwargs)
    except av.FFmpegError as error:
        raise DataError(f"the video cannot be read ({error.strerror})") from None
    if get_video_stream(container) is None:
        container.close()
        raise DataError("the file has no video stream that FFmpeg can decode")
    return container


def get_video_stream(container: Any) -> Any:
    """Return the main decodable video stream of `container`, or None. Cover art is not video."""
    streams = [
        stream
        for stream in (container.streams.best("video"), *container.streams.video)
        if stream is not None
        and stream.codec_context is not None
        and not stream.disposition & av.stream.Disposition.attached_pic
    ]
    return streams[0] if streams else None


def is_video_file(path: Path) -> bool:
    """Return whether FFmpeg decodes a frame of `path`."""
    with suppress(DataError), open_video(path) as container:
        return any(True for _ in decode_video(container))
    return False


def get_timing(stream: Any, seconds: Fraction, rotation: int = 0) -> FrameTiming:
    """Return the timing of a frame of `stream` that is displayed rotated by `rotation` degrees."""
    rate = stream.guessed_rate or stream.average_rate or _DEFAULT_RATE
    aspect_ratio = stream.sample_aspect_ratio or Fraction(1)
    is_transposed = round(rotation / 90) % 2
    return FrameTiming(
        seconds, rate, stream.time_base, 1 / aspect_ratio if is_transposed else aspect_ratio
    )


def convert_frame(frame: av.VideoFrame, intensity_range: IntensityRange) -> BgrImage:
    """Return the pixels of `frame`, rotated as in a player. 16-bit gray uses `intensity_range`."""
    is_gray16 = frame.format.name in ("gray16le", "gray16be")
    pixels: np.ndarray = frame.to_ndarray(format="gray16le" if is_gray16 else "bgr24")
    pixels = np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))
    return read_image(pixels, intensity_range=intensity_range)


def decode_video(
    container: Any, intensity_range: IntensityRange = ()
) -> Generator[Frame, None, None]:
    """Yield every decodable frame of the finite `container`, continuing after corrupt data.

    Raises:
        DataError: after the last frame, if the video is corrupt, truncated or empty.
    """
    stream, errors = get_video_stream(container), set[str]()
    frame_count, next_seconds = 0, Fraction(0)
    # AVI stores only decoding times, which are the presentation times after a constant delay.
    uses_dts = container.format.name == "avi" and stream.codec_context.has_b_frames
    start_pts = None if uses_dts else stream.start_time
    for packet in _demux_packets(container, stream, errors):
        try:
            frames = stream.decode(packet)
        except av.FFmpegError:
            errors.add("corrupt")
            continue
        for frame in frames:
            if frame.is_corrupt:
                errors.add("corrupt")
            pts = frame.dts if uses_dts else frame.best_effort_timestamp
            start_pts = pts if start_pts is None else start_pts
            seconds = next_seconds if pts is None else (pts - start_pts) * stream.time_base
            timing = get_timing(stream, seconds, frame.rotation)
            yield Frame(convert_frame(frame, intensity_range), frame_count, timing)
            frame_count, next_seconds = frame_count + 1, seconds + 1 / timing.rate
    if errors or not frame_count:
        total = f" of {stream.frames}" if stream.frames > frame_count else ""
        cause = " and ".join(sorted(errors)) or "empty"
        raise DataError(f"the video is {cause}; {frame_count}{total} frames were decoded")


def _demux_packets(container: Any, stream: Any, errors: set[str]) -> Iterator[av.Packet | None]:
    """Yield the packets of `stream`, then None to flush. Record any damage in `errors`."""
    packets, end_seconds = container.demux(), None
    while (packet := _read_packet(container, packets, errors)) is not None:
        if packet.pts is not None:
            packet_end = (packet.pts + (packet.duration or 0)) * packet.time_base
            end_seconds = packet_end if end_seconds is None else max(end_seconds, packet_end)
        if packet.stream_index == stream.index and packet.size:
            if packet.is_corrupt:
                errors.add("corrupt")
            yield packet
    yield None
    tolerance = max(_DURATION_TOLERANCE_SECONDS, 2 / get_timing(stream, Fraction(0)).rate)
    ends_early = end_seconds is not None and end_seconds + tolerance < _get_duration(container)
    size = container.size or math.inf
    if ends_early or any(entry.pos >= size for entry in stream.index_entries):
        errors.add("truncated")


def _get_duration(container: Any) -> float:
    """Return the duration that the header declares, in seconds, or 0."""
    stream = get_video_stream(container)
    if container.format.name == "avi":  # FFmpeg scales its duration by the actual file size.
        return float(stream.frames * stream.time_base)
    # The duration of other formats is estimated, or follows from their index.
    is_declared = container.format.name in ("asf", "flv", "matroska,webm", "mxf")
    return (container.duration or 0) / av.time_base if is_declared else 0


def _read_packet(container: Any, packets: Iterator[av.Packet], errors: set[str]) -> Any:
    """Return the next packet or None. A demuxer that skips corrupt data says so only in its log."""
    level, skips_repeated = av.logging.get_level(), av.logging.get_skip_repeated()
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)
    try:
        with av.logging.Capture() as log:
            packet = next(packets, None)
    except av.FFmpegError:
        errors.add("corrupt")
        return None
    finally:
        av.logging.set_level(level)
        av.logging.set_skip_repeated(skips_repeated)
    if any(name == container.format.name for _, name, _ in log):
        errors.add("corrupt")
    return packet


class VideoWriter:
    """Writes an MP4 file that browsers play: H.264 in 4:2:0, with the source's timestamps.

    Args:
        path: the file to create.
        is_live: encode without delay, and keep the file playable if the process is killed.
    """

    def __init__(self, path: Path, is_live: bool = False) -> None:
        flags = "+hybrid_fragmented" if is_live else "+faststart"
        options = {"movflags": flags} | (
            {"frag_duration": "1000000", "flush_packets": "1"} if is_live else {}
        )
        self._container = av.open(path.absolute(), "w", format="mp4", container_options=options)
        self._is_live = is_live
        self._stream: Any = None
        self._last_pts: int | None = None
        self._pts_offset = self._frame_duration = 0

    def write(self, pixels: BgrImage, timing: FrameTiming) -> None:
        """Encode a frame. It is resized if the source's resolution has changed."""
        # 4:2:0 requires even sides.
        pixels = cv2.copyMakeBorder(
            pixels, 0, pixels.shape[0] % 2, 0, pixels.shape[1] % 2, cv2.BORDER_REPLICATE
        )  # type: ignore[assignment]
        if self._stream is None:
            self._add_stream(pixels, timing)
        codec = self._stream.codec_context
        frame = av.VideoFrame.from_ndarray(pixels, "bgr24").reformat(
            codec.width, codec.height, "yuv420p", dst_colorspace=Colorspace.ITU709
        )
        pts = max(round(timing.seconds / codec.time_base), 0) + self._pts_offset
        if self._last_pts is not None and pts <= self._last_pts:
            # Timestamps restart where recordings were concatenated, and MP4 needs increasing ones.
            step = 1 if self._last_pts - pts < self._frame_duration else self._frame_duration
            self._pts_offset += (self._last_pts + step - pts) * (step > 1)
            pts = self._last_pts + step
        frame.pts, frame.time_base, frame.duration = pts, codec.time_base, self._frame_duration
        self._last_pts = pts
        self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        """Flush the encoder, and finish the file."""
        with closing(self._container):
            if self._stream is not None:
                self._container.mux(self._stream.encode(None))

    def _add_stream(self, pixels: BgrImage, timing: FrameTiming) -> None:
        options = {"preset": "veryfast", "crf": "20"} | (
            {"tune": "zerolatency"} if self._is_live else {"bf": "0"}
        )
        self._stream = self._container.add_stream("libx264", timing.rate, options)
        codec = self._stream.codec_context
        codec.height, codec.width = pixels.shape[:2]
        codec.pix_fmt, codec.sample_aspect_ratio = "yuv420p", timing.pixel_aspect_ratio
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        codec.color_range = _LIMITED_RANGE
        codec.time_base = self._stream.time_base = timing.time_base
        self._frame_duration = max(round(1 / timing.rate / timing.time_base), 1)
