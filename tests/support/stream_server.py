"""Live streams on the loopback interface, whose frames show their index as a bar code."""

import re
import socketserver
import struct
import threading
import time
from contextlib import contextmanager, suppress
from fractions import Fraction

import av
import cv2
import numpy as np

FRAME_RATE = 30
_BIT_COUNT = 16
_SDP = b"v=0\r\ns=test\r\nt=0 0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\n"


def encode_index(index, height=32, bar_width=16):
    """Return a BGR image of black and white bars, the bits of `index`."""
    bits = ((index >> np.arange(_BIT_COUNT)) & 1).astype(np.uint8) * 255
    return np.ascontiguousarray(np.tile(bits.repeat(bar_width)[None, :, None], (height, 1, 3)))


def decode_index(image):
    bar_width = image.shape[1] // _BIT_COUNT
    bits = image[image.shape[0] // 2, bar_width // 2 :: bar_width, 0] > 127
    return int(bits @ 2 ** np.arange(_BIT_COUNT))


@contextmanager
def serve_stream(scheme="http", drop_after=None, file_content=None, **image_kwargs):
    """Yield the URL, and the `time.monotonic()` of frame 0.

    Args:
        scheme: "http" for MJPEG, or "rtsp" for H.264 in interleaved RTP.
        drop_after: close each connection after this many frames.
        file_content: bytes to serve over HTTP instead of a stream.
        image_kwargs: passed to `encode_index`.
    """
    start_time, stopped = time.monotonic(), threading.Event()

    def generate_frames():
        first = int((time.monotonic() - start_time) * FRAME_RATE) + 1
        for index in range(first, first + (drop_after or 2**_BIT_COUNT)):
            if stopped.wait(start_time + index / FRAME_RATE - time.monotonic()):
                return
            yield encode_index(index, **image_kwargs)

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            with suppress(ConnectionError):
                if scheme == "rtsp":
                    _serve_rtsp(self, generate_frames())
                else:
                    _serve_http(self, generate_frames(), file_content)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield f"{scheme}://127.0.0.1:{server.server_address[1]}/live", start_time
        finally:
            stopped.set()
            server.shutdown()


def _read_request(handler):
    return b"".join(iter(lambda: handler.rfile.readline().lstrip(b"\r\n"), b""))


def _serve_http(handler, frames, file_content):
    _read_request(handler)
    write = handler.wfile.write
    if file_content:
        write(
            b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(file_content), file_content)
        )
        return
    write(b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace; boundary=frame\r\n\r\n")
    for pixels in frames:
        data = cv2.imencode(".jpg", pixels)[1].tobytes()
        header = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(data)
        write(header + data + b"\r\n")


def _serve_rtsp(handler, frames):
    write, request = handler.wfile.write, b""
    while not request.startswith(b"PLAY"):
        if not (request := _read_request(handler)):
            return
        body = _SDP if request.startswith(b"DESCRIBE") else b""
        write(b"RTSP/1.0 200 OK\r\n%b\r\nSession: 1\r\n" % re.search(rb"CSeq: \d+", request)[0])
        if request.startswith(b"SETUP"):
            write(b"Transport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n")
        write(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
    encoder, sequence_number = av.CodecContext.create("libx264", "w"), 0
    encoder.options = {"preset": "ultrafast", "tune": "zerolatency"}
    encoder.pix_fmt, encoder.time_base = "yuv420p", Fraction(1, FRAME_RATE)
    for index, pixels in enumerate(frames):
        if not index:
            encoder.height, encoder.width = pixels.shape[:2]
        (packet,) = encoder.encode(av.VideoFrame.from_ndarray(pixels, "bgr24"))
        for unit in re.split(b"\0?\0\0\1", bytes(packet))[1:]:
            timestamp, sequence_number = index * 90_000 // FRAME_RATE, (sequence_number + 1) % 2**16
            payload = struct.pack("!BBHII", 0x80, 96, sequence_number, timestamp, 1) + unit
            write(struct.pack("!cBH", b"$", 0, len(payload)) + payload)
