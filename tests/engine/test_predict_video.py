"""`predict` on video files and live streams, and tracking, with a fake detector."""

import csv
import itertools
import signal
import socket
import time
from collections import defaultdict

import av
import cv2
import numpy as np
import pytest
from fake_detector import FakeDetector, make_gray_image, read_entries, read_tree, write_video
from stream_server import decode_index, encode_index, serve_stream

import centernet2
from centernet2.errors import ConfigError, DataError


def make_noise_frames(count):
    return list(np.random.default_rng(0).integers(0, 256, (count, 48, 64, 3), np.uint8))


def decode_frames(path):
    with av.open(path) as container:
        return list(container.decode(video=0))


def list_packets(path):
    with av.open(path) as container:
        return [(packet.pos, packet.size) for packet in container.demux() if packet.size]


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp4", "libx264"), ("a.mkv", "mjpeg"), ("a.avi", "mjpeg")]
)
@pytest.mark.parametrize("damage", ["none", "middle", "end"])
def test_damaged_video_is_decoded_and_reported(damage, name, codec, tmp_path):
    options = {"movflags": "faststart"} if name == "a.mp4" else {}
    path = write_video(tmp_path / name, make_noise_frames(30), codec, container_options=options)
    packets, content = list_packets(path), bytearray(path.read_bytes())
    if damage == "none":
        directory = centernet2.predict(FakeDetector(), path, output=tmp_path / "out")
        times = [entry["time"] for entry in read_entries(directory)]
        assert times == pytest.approx(np.arange(30) / 10)
        return
    start, end = packets[12][0] - 16 * (name != "a.mp4"), packets[15][0] - 16
    content[start : end if damage == "middle" else None] = bytes(end - start) * (damage == "middle")
    path.write_bytes(content)
    with pytest.raises(DataError, match=f"{name}: the video is (corrupt|truncated)"):
        centernet2.predict(FakeDetector(), path, output=tmp_path / "out")
    entries = read_entries(tmp_path / "out")
    if damage == "middle":
        assert 20 <= len(entries) < 30 and entries[-1]["time"] == 2.9
    else:
        assert 11 <= len(entries) <= 12
    frames = decode_frames(tmp_path / f"out/pictures/{name.removesuffix('.mp4')}.mp4")
    assert [frame.time for frame in frames] == pytest.approx([entry["time"] for entry in entries])


@pytest.mark.parametrize("name", ["a.avi", "a.flv", "a.h264", "a.ts"])
def test_reordered_frames_have_their_presentation_times(name, tmp_path):
    source = write_video(tmp_path / name, [make_gray_image(9)] * 12, "libx264", rate=25)
    assert av.video.frame.PictureType.B in [frame.pict_type for frame in decode_frames(source)]
    directory = centernet2.predict(FakeDetector(), source, output=tmp_path / "out", pictures=False)
    assert [entry["time"] for entry in read_entries(directory)] == pytest.approx(np.arange(12) / 25)


def test_output_is_browser_compatible_and_keeps_a_variable_frame_rate(tmp_path):
    times, color = [0, 40, 80, 1000, 1033, 2500], (200, 100, 30)
    frames = [np.full((33, 641, 3), color, np.uint8)] * len(times)
    source = write_video(tmp_path / "a.mkv", frames, "ffv1", times=times)
    directory = centernet2.predict(FakeDetector(), source, output=tmp_path / "out")
    assert [entry["time"] * 1000 for entry in read_entries(directory)] == pytest.approx(times)
    with av.open(path := directory / "pictures/a.mkv.mp4") as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt, codec.width, codec.height) == (
            "h264",
            "yuv420p",
            642,
            34,
        )
    frames = decode_frames(path)
    assert [frame.time * 1000 for frame in frames] == pytest.approx(times)
    assert frames[0].to_ndarray(format="bgr24")[20, 400].tolist() == pytest.approx(color, abs=4)
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")


def test_rotation_metadata_is_applied_as_by_opencv(tmp_path):
    pixels, images, model = make_gray_image(0, 64), [], FakeDetector()
    pixels[:16, :16], model.on_call = 255, images.append
    source = write_video(tmp_path / "a.mp4", [pixels], "libx264", rotation=90)
    centernet2.predict(model, source, output=tmp_path / "out")
    expected = cv2.VideoCapture(str(source)).read()[1]
    assert images[0].shape == (64, 32, 3) and np.array_equal(images[0] > 127, expected > 127)


def test_concatenated_recordings_change_resolution_and_restart_their_timestamps(tmp_path):
    parts = [
        write_video(tmp_path / "part.ts", [make_gray_image(0, width)] * 5, "libx264").read_bytes()
        for width in (640, 400)
    ]
    (source := tmp_path / "a.ts").write_bytes(b"".join(parts))
    with pytest.raises(DataError, match="corrupt; 10 frames"):  # Its packet counter restarts.
        centernet2.predict(FakeDetector(), source, output=tmp_path / "out")
    frames = decode_frames(tmp_path / "out/pictures/a.ts.mp4")
    assert [frame.time for frame in frames] == pytest.approx(np.arange(10) / 10)


@pytest.mark.parametrize("scheme", ["http", "rtsp"])
def test_live_stream_drops_frames_reconnects_and_ends_on_sigint(scheme, tmp_path):
    model, indices, lags = FakeDetector(), [], []

    def run_slow_model(image):
        indices.append(decode_index(image))
        lags.append(time.monotonic() - start_time - indices[-1] / 30)
        time.sleep(0.2)
        if indices[-1] > indices[0] + 70:  # Beyond the first connection.
            signal.raise_signal(signal.SIGINT)

    model.on_call, handler = run_slow_model, signal.getsignal(signal.SIGINT)
    with serve_stream(scheme, drop_after=60) as (url, start_time):
        address = url.replace("//", "//user:hunter2@") + "?channel=1&token=hunter2"
        directory = centernet2.predict(model, address, output=tmp_path)
    # A queue would be 5 frames further behind for every frame that the model takes.
    assert len(indices) < 20 and np.median(lags) < 0.5 and indices == sorted(set(indices))
    entries = read_entries(directory)
    assert len(entries) == len(indices) == len(decode_frames(directory / "pictures/stream.mp4"))
    assert entries[0]["file"] == f"{url}?channel=1&token=***" and entries[-1]["frame"] > 30
    assert not any(b"hunter2" in content for content in read_tree(directory).values())
    assert signal.getsignal(signal.SIGINT) is handler and not list(directory.glob("*.progress"))


def test_url_of_a_file_yields_every_frame(tmp_path):
    path = write_video(
        tmp_path / "a.mp4", 12, "libx264", container_options={"movflags": "faststart"}
    )
    with serve_stream(file_content=path.read_bytes()) as (url, _):
        directory = centernet2.predict(FakeDetector(), url, output=tmp_path / "out")
    assert [entry["frame"] for entry in read_entries(directory)] == list(range(12))


def test_unavailable_stream_raises_and_writes_nothing(tmp_path):
    with socket.socket() as unconnected:  # Bound, so that no other server has the port.
        unconnected.bind(("127.0.0.1", 0))
        url = f"rtsp://user:hunter2@127.0.0.1:{unconnected.getsockname()[1]}/a"
        for source, message in ((url, r"^rtsp://127[^@]*refused\)$"), (9999, "^9999: the video")):
            with pytest.raises(DataError, match=message):
                centernet2.predict(FakeDetector(), source, output=tmp_path / "out")
        with pytest.raises(ConfigError, match="must be the only source"):
            centernet2.predict(FakeDetector(), [url, tmp_path], output=tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_crossing_objects_keep_their_track_ids(tmp_path):
    """Ten objects move right and ten move down, through each other, with noisy detections."""
    random, frame_count = np.random.default_rng(0), 60
    lanes, delays = np.arange(10) * 45 + 40.0, random.uniform(0, 20, 10)
    starts = np.concatenate([np.stack([delays, lanes], 1), np.stack([lanes, delays[::-1]], 1)])
    velocities = np.repeat(np.eye(2), 10, axis=0) * random.uniform(7, 8, (20, 1))
    corners = starts + velocities * np.arange(frame_count)[:, None, None]
    distances = np.linalg.norm(corners[:, :10, None] - corners[:, None, 10:], axis=-1)
    assert (distances.min(0) < 30).sum() >= 10

    def detect_objects(image):
        boxes = np.tile(corners[decode_index(image)], 2) + np.array([0, 0, 36, 36])
        # A tenth of the scores are below the threshold, and the class identifies the object.
        scores = np.where(random.random(20) < 0.1, 0.3, 0.9)
        return np.column_stack([boxes + random.normal(0, 1, (20, 4)), scores, range(20)])

    model = FakeDetector(detect_objects, list(map(str, range(20))), threshold=0.5)
    source = write_video(tmp_path / "a.avi", list(map(encode_index, range(frame_count))), rate=30)
    directory = centernet2.predict(model, source, output=tmp_path / "out", track=True)
    track_ids = defaultdict(set)
    for entry in read_entries(directory):
        assert entry["score"] > 0.5
        track_ids[entry["class_name"]].add(entry["track_id"])
    assert sorted(itertools.chain(*track_ids.values())) == list(range(1, 21))
    rows = list(csv.DictReader((directory / "tracks.csv").read_text().splitlines()))
    assert {row["class_name"]: {int(row["track_id"])} for row in rows} == track_ids
