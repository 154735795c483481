"""The file input and output of `predict`, with a fake detector."""

import csv
import errno
import json
import os
import shutil
import signal
import threading
import time
import weakref

import cv2
import numpy as np
import pytest
import torch
from fake_detector import (
    FakeDetector,
    make_gray_image,
    read_entries,
    read_tree,
    write_images,
    write_video,
)
from PIL import Image

import centernet2
from centernet2.cli import main
from centernet2.data.formats import FORMATS
from centernet2.data.load import load_dataset
from centernet2.errors import ConfigError, DataError
from centernet2.inference import decoding, prediction_job, prediction_writer, video
from centernet2.inference.prefetch import BoundedFutureQueue
from centernet2.visualization import draw_detections


@pytest.fixture
def model(monkeypatch):
    for module in (prediction_job, prediction_writer):
        monkeypatch.setattr(module, "DECODER_THREADS", 3)
    return FakeDetector()


def call_before(monkeypatch, module, name, action):
    original = getattr(module, name)
    monkeypatch.setattr(
        module, name, lambda *args, **kwargs: (action(*args), original(*args, **kwargs))[1]
    )


def read_rows(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.reader(file))


def predict_names(model, sources, output):
    entries = read_entries(centernet2.predict(model, sources, output=output))
    return [os.path.basename(entry["file"]) for entry in entries]


def read_frame_levels(video):
    capture, levels = cv2.VideoCapture(str(video)), []
    while (frame := capture.read()[1]) is not None:
        levels.append(frame[:, 400:].mean())
    return levels


def test_decoding_inference_and_drawing_run_concurrently(model, tmp_path, monkeypatch):
    # Two decoder threads, two drawing threads and the model must all reach the barrier.
    barrier = threading.Barrier(5, timeout=20)

    def wait_at_barrier(should_wait):
        if should_wait:
            barrier.wait()

    call_before(
        monkeypatch, decoding, "read_image", lambda path: wait_at_barrier(path.stem in ("03", "04"))
    )
    call_before(
        monkeypatch,
        prediction_writer,
        "draw_instances",
        lambda image, *_: wait_at_barrier(image.max() < 10),
    )
    model.on_call = lambda image: wait_at_barrier(len(model.calls) == 3)
    directory = centernet2.predict(model, write_images(tmp_path / "in", 6), output=tmp_path / "out")
    assert len(read_entries(directory)) == 6


def test_order_is_preserved_and_corrupt_files_are_reported_last(model, tmp_path, monkeypatch):
    source = write_images(tmp_path / "in", 9)
    write_video(source / "04a.avi", 7), write_video(source / "04b.avi", 2)
    for name in ("00.jpg", "06.mp4"):
        (source / name).write_bytes(b"not an image")
    random = np.random.default_rng(0)
    for module, name in ((decoding, "read_image"), (prediction_writer, "draw_instances")):
        call_before(monkeypatch, module, name, lambda *_: time.sleep(random.uniform(0, 0.02)))
    with pytest.raises(DataError, match=r"(?s)00\.jpg: the file is empty.*06\.mp4: the video"):
        centernet2.predict(model, source, output=tmp_path / "out")
    entries = read_entries(tmp_path / "out")
    expected_levels = [*range(5), *range(7), *range(2), *range(5, 9)]
    assert [round(entry["score"] * 51) for entry in entries] == expected_levels
    assert [entry["frame"] for entry in entries if "frame" in entry] == expected_levels[5:14]
    assert len(list((tmp_path / "out/pictures").iterdir())) == 11
    for name, count in (("04a", 7), ("04b", 2)):
        levels = read_frame_levels(tmp_path / f"out/pictures/{name}.avi.mp4")
        assert len(levels) == count and (np.diff(levels) > 0).all()


@pytest.mark.parametrize(
    ("source_type", "max_alive"), [("images", 12), ("video", 13), ("huge images", 1)]
)
def test_slow_drawing_keeps_memory_bounded(source_type, max_alive, model, tmp_path, monkeypatch):
    if source_type == "huge images":
        monkeypatch.setattr(BoundedFutureQueue, "MAX_PIXELS", 1000)
    source = (
        write_video(tmp_path / "a.avi", 40)
        if source_type == "video"
        else write_images(tmp_path, 40)
    )
    read, images, alive = decoding.read_image, [], []

    def read_and_count(source, **kwargs):
        alive.append(sum(image() is not None for image in images))
        images.append(weakref.ref(pixels := read(source, **kwargs)))
        return pixels

    for module in (decoding, video):
        monkeypatch.setattr(module, "read_image", read_and_count)
    call_before(monkeypatch, prediction_writer, "draw_instances", lambda *_: time.sleep(0.01))
    directory = centernet2.predict(model, source, output=tmp_path / "out")
    assert len(read_entries(directory)) == 40 and max(alive) <= max_alive


@pytest.fixture
def default_sigint_handler():
    """A shell starts background jobs with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("default_sigint_handler")
@pytest.mark.parametrize("is_video", [False, True])
def test_sigint_keeps_completed_predictions(is_video, model, tmp_path, monkeypatch):
    source = write_video(tmp_path / "a.avi", 20) if is_video else write_images(tmp_path, 20)
    threads, handler, signals_during_close = (
        threading.enumerate(),
        signal.getsignal(signal.SIGINT),
        [],
    )
    model.on_call = lambda image: len(model.calls) == 6 and signal.raise_signal(signal.SIGINT)
    call_before(monkeypatch, prediction_writer, "draw_instances", lambda *_: time.sleep(0.05))

    def send_second_sigint(writer):
        if len(model.calls) == 6 and threading.current_thread() is threading.main_thread():
            signals_during_close.append(signal.raise_signal(signal.SIGINT))

    call_before(monkeypatch, prediction_writer.PredictionWriter, "_close_video", send_second_sigint)
    with pytest.raises(KeyboardInterrupt):
        centernet2.predict(model, source, output=tmp_path / "out", labels=not is_video)
    assert len(read_entries(tmp_path / "out")) == 5 and signals_during_close
    visualizations = list((tmp_path / "out/pictures").iterdir())
    assert len(read_frame_levels(visualizations[0]) if is_video else visualizations) == 5
    assert is_video or len(centernet2.check(tmp_path / "out/model_labelled.json")["splits"]) == 1
    assert signal.getsignal(signal.SIGINT) is handler
    assert not [thread for thread in {*threading.enumerate()} - {*threads} if "Pool" in thread.name]


def test_visualizations_with_colliding_names_are_all_written(model, tmp_path):
    for index, name in enumerate(("a.png", "a.png.jpg", "a.png.jpg.jpg")):
        cv2.imwrite(str(tmp_path / name), make_gray_image(50 * index))
    directory = centernet2.predict(model, tmp_path, output=tmp_path / "out")
    visualizations = sorted((directory / "pictures").iterdir())
    assert [cv2.imread(str(path))[-1, -1, 0] for path in visualizations] == [50, 100, 0]


@pytest.mark.parametrize("name", ["pictures", "counts.csv", "model_labelled.json"])
def test_user_files_are_not_overwritten(name, model, tmp_path):
    source = write_images(tmp_path / "in", 1)
    (tmp_path / name).write_text("user content")
    with pytest.raises(ConfigError, match=f"contains {name}"):
        centernet2.predict(model, source, output=tmp_path, labels=True)
    assert sorted(os.listdir(tmp_path)) == sorted(["in", name]) and not model.calls


def test_earlier_predictions_are_not_overwritten(model, tmp_path):
    source = write_images(tmp_path / "in", 2)
    expected = read_tree(centernet2.predict(model, source, output=tmp_path / "out", labels=True))
    centernet2.predict(model, source, output=tmp_path / "out", labels=True, resume=True)
    for kwargs in ({"labels": True}, {"resume": True, "threshold": 0.5}):
        with pytest.raises(ConfigError, match="contains earlier predictions"):
            centernet2.predict(model, source, output=tmp_path / "out", **kwargs)
    assert read_tree(tmp_path / "out") == expected and len(model.calls) == 2


def test_visualization_above_jpeg_size_limit_is_downscaled(model, tmp_path):
    Image.new("RGB", (70_000, 10)).save(tmp_path / "strip.png")
    directory = centernet2.predict(model, tmp_path / "strip.png", output=tmp_path)
    assert 65_000 < Image.open(directory / "pictures/strip.png.jpg").width <= 65_500


def test_video_above_h264_size_limit_is_downscaled(model, tmp_path):
    source = write_video(tmp_path / "wide.avi", [make_gray_image(0, 17_000)] * 3)
    directory = centernet2.predict(model, source, output=tmp_path / "out")
    assert len(read_frame_levels(directory / "pictures/wide.avi.mp4")) == 3


def test_tilde_in_output_is_expanded(model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    centernet2.predict(model, write_images(tmp_path / "in", 1), output="~/out")
    assert len(read_entries(tmp_path / "out")) == 1


def test_mask_overlay_changes_only_mask_pixels_of_a_copy(model):
    image = np.zeros((200, 640, 3), np.uint8)
    model.compute, model.has_masks = lambda image: [[100, 50, 300, 150, 0.9, 0]], True
    instances = model.detect(image, torch.zeros(1))
    visualization = np.asarray(draw_detections(image, instances, ["é $"]))
    outline = visualization[100, 100]
    assert (
        visualization[100, 150] == pytest.approx(0.45 * outline, abs=1) and outline[0] > outline[2]
    )
    assert visualization[40, 105].any() and not visualization[100, 250].any() and not image.any()


@pytest.fixture(scope="module")
def mixed_sources(tmp_path_factory):
    """3 images, an unreadable one, a video of 6 frames, a TIFF of 3 pages and 1 more image."""
    directory = write_images(tmp_path_factory.mktemp("mixed"), 3)
    (directory / "03.jpg").touch()
    write_video(directory / "04.avi", 6)
    pages = [Image.fromarray(make_gray_image(level)) for level in (10, 20, 30)]
    pages[0].save(directory / "05.tif", save_all=True, append_images=pages[1:])
    shutil.copy(directory / "01.png", directory / os.fsdecode(b"06\xff.png"))
    return directory


@pytest.mark.parametrize(
    ("failing_call", "kwargs"),
    [
        (2, {"labels": True}),
        (7, {"track": True}),
        (10, {"label_format": "coco"}),
        (12, {"track": True, "labels": True}),
    ],
)
def test_model_error_keeps_results_and_resumes(failing_call, kwargs, mixed_sources, tmp_path):
    def predict(resume=False, on_call=lambda image: None):
        model.calls, model.on_call = [], on_call
        with pytest.raises(DataError, match=r"03\.jpg: the file is empty"):
            centernet2.predict(model, mixed_sources, output=output, resume=resume, **kwargs)
        return read_tree(output)

    model, output = FakeDetector(), tmp_path / "out"
    model.has_masks = True
    expected, expected_entries = predict(), read_entries(output)
    shutil.rmtree(output)
    with pytest.raises(ZeroDivisionError):
        predict(on_call=lambda image: 1 / (len(model.calls) - failing_call))
    assert read_entries(output) == expected_entries[: failing_call - 1]
    assert len(read_rows(output / "counts.csv")) == failing_call
    with pytest.raises(ConfigError, match="Pass --resume"):
        predict()
    assert predict(resume=True) == expected
    assert len(model.calls) == 13 - (failing_call - 1)


def test_full_disk_keeps_results_and_resumes_in_the_default_directory(model, tmp_path, monkeypatch):
    source = write_images(tmp_path / "in", 8)
    expected = read_tree(centernet2.predict(model, source, output=tmp_path / "expected"))
    monkeypatch.chdir(tmp_path)

    def fail_on_fourth_image(path, destination):
        if destination.name == "03.png.jpg":
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        call_before(patch, prediction_writer, "_move_file", fail_on_fourth_image)
        centernet2.predict(model, source)
    assert len(read_entries(tmp_path / "predictions")) == 3
    assert read_tree(centernet2.predict(model, source, resume=True)) == expected
    assert not (tmp_path / "predictions-2").exists()


def test_resume_accepts_a_removed_unfinished_file_but_no_changed_finished_one(model, tmp_path):
    source, output = write_images(tmp_path / "in", 4), tmp_path / "out"
    model.on_call = lambda image: 1 / (int(image.max()) - 10)
    with pytest.raises(ZeroDivisionError):
        centernet2.predict(model, source, output=output)
    (source / "02.png").unlink()
    copy = shutil.copytree(output, tmp_path / "copy")
    assert len(read_entries(centernet2.predict(model, source, output=output, resume=True))) == 3
    cv2.imwrite(str(source / "00.png"), make_gray_image(99, width=50))
    with pytest.raises(ConfigError, match=r"00\.png, which has changed"):
        centernet2.predict(model, source, output=copy, resume=True)


def test_earlier_outputs_are_not_sources(model, tmp_path):
    write_images(tmp_path, 1), write_video(tmp_path / "a.avi", 1)
    write_images(tmp_path / "pictures", 1)  # The user's own.
    write_images(tmp_path / "from_0.5/pictures", 1)
    (tmp_path / "from_0.5/predictions.json").write_text("[]")
    centernet2.predict(model, tmp_path, output=tmp_path / "first", labels=True)
    centernet2.predict(model, tmp_path, output=tmp_path / "second", label_format="coco")
    assert predict_names(model, tmp_path, tmp_path / "third") == ["00.png", "a.avi", "00.png"]
    assert len(predict_names(model, f"{tmp_path}/**/*.*g", tmp_path / "fourth")) == 2
    assert len(predict_names(model, tmp_path / "first/pictures", tmp_path / "fifth")) == 3


def test_symbolic_links_and_glob_patterns(model, tmp_path):
    source = tmp_path / "set"
    write_images(source / "day1", 1), write_images(tmp_path / "store[1]", 2)
    (source / "day2").symlink_to(tmp_path / "store[1]")
    (source / "day1/cycle").symlink_to(source)
    counts = {"set": 3, "set/**/*.png": 3, "set/day?/01.*": 1, "set/*2": 2, "store[1]": 2}
    for index, (pattern, count) in enumerate(counts.items()):
        assert len(predict_names(model, tmp_path / pattern, tmp_path / str(index))) == count
    with pytest.raises(DataError, match=r"\*\.jpg holds no images"):
        centernet2.predict(model, source / "*.jpg", output=tmp_path / "none")


def test_every_media_file_is_processed_or_listed(model, tmp_path):
    source = tmp_path / "in"
    source.mkdir()
    for name in ("a.avif", "b.jp2", "c.tga"):
        Image.fromarray(make_gray_image(50)).save(source / name)
    Image.fromarray(make_gray_image(50)).save(source / "d", "JPEG")
    write_video(source / "e.MTS", 1, "libx264", format="mpegts")
    write_video(source / "f.wmv", 1, "wmv2")
    write_video(source / "g.nut", 1)
    for name in ("notes.md", "script.ts"):
        (source / name).write_text("not media")
    torch.save(torch.rand(1000), source / "weights.pth")
    unreadable = ["u.heic", "v.jxl", "w.NEF", "x.flv", "y.png"]
    for name in unreadable[:-1]:
        (source / name).write_bytes(b"\0invalid")
    (source / "y.png").symlink_to("missing")
    with pytest.raises(DataError) as error:
        centernet2.predict(model, source, output=tmp_path / "out")
    lines = str(error.value).splitlines()[1:]
    assert [os.path.basename(line.split(":")[0]) for line in lines] == unreadable
    names = [os.path.basename(entry["file"]) for entry in read_entries(tmp_path / "out")]
    assert names == ["a.avif", "b.jp2", "c.tga", "d", "e.MTS", "f.wmv", "g.nut"]


@pytest.mark.parametrize("name", ["a.tiff", "a.gif", "16-bit.tiff", "float.tiff"])
def test_pages_are_frames(name, model, tmp_path):
    pages = [make_gray_image(level) for level in (102, 153, 204)]
    if name == "16-bit.tiff":
        cv2.imwritemulti(str(tmp_path / name), [page.astype(np.uint16) * 16 for page in pages])
    elif name == "float.tiff":
        uncompressed = [cv2.IMWRITE_TIFF_COMPRESSION, 1]
        cv2.imwritemulti(
            str(tmp_path / name), [page / np.float32(255) for page in pages], uncompressed
        )
    else:
        first, *others = map(Image.fromarray, pages)
        first.save(tmp_path / name, save_all=True, append_images=others)
    entries = read_entries(centernet2.predict(model, tmp_path / name, output=tmp_path / "out"))
    assert [entry["frame"] for entry in entries] == [0, 1, 2] and "time" not in entries[0]
    assert [entry["score"] for entry in entries] == pytest.approx([0.4, 0.6, 0.8], abs=0.01)
    assert len(list((tmp_path / "out/pictures" / name).iterdir())) == 3


def test_all_sources_use_the_intensity_range_of_the_model(model, tmp_path):
    model.cfg.INPUT.INTENSITY_RANGE = [7000.0, 8000.0]
    pixels = np.full((32, 64), 7600, np.uint16)
    (
        cv2.imwrite(str(tmp_path / "a.png"), pixels),
        cv2.imwritemulti(str(tmp_path / "b.tif"), [pixels] * 2),
    )
    write_video(tmp_path / "c.mkv", [pixels], "ffv1")
    centernet2.predict(model, tmp_path, output=tmp_path / "out")
    assert model.calls == [153] * 4


def test_truncated_tiff_keeps_its_intact_pages(model, tmp_path):
    first, *others = (Image.fromarray(make_gray_image(level)) for level in (1, 2, 3))
    first.save(path := tmp_path / "a.tiff", save_all=True, append_images=others)
    path.write_bytes(path.read_bytes()[:-5000])
    with pytest.raises(DataError, match=r"a\.tiff: page 3 cannot be read"):
        centernet2.predict(model, path, output=tmp_path / "out")
    assert len(read_entries(tmp_path / "out")) == 2


def test_counts_have_a_row_per_frame_and_no_formulas(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [[1, 1, 9, 9, 0.9, label] for label in (0, 0, 1, 2)]
    model = FakeDetector(lambda image: rows * bool(image.max()), ["=1+1", "other", 'é, "x"'], 0.5)
    monkeypatch.setattr("centernet2.api.predict.resolve_detector", lambda *_: model)
    cv2.imwrite("@a.png", make_gray_image(0)), write_video("b.avi", 2)
    main(["predict", "model", "@a.png", "b.avi", "--classes", "=1+1", 'é, "x"', "SEED", "1"])
    assert read_rows(tmp_path / "predictions/counts.csv") == [
        ["file", "frame", "'=1+1", 'é, "x"'],
        ["'@a.png", "", "0", "0"],
        ["b.avi", "0", "0", "0"],
        ["b.avi", "1", "2", "1"],
    ]
    assert [entry["category_id"] for entry in read_entries(tmp_path / "predictions")] == [7, 7, 9]
    with pytest.raises(ConfigError, match=r"no class 'cat'\. Its classes are =1\+1, other"):
        centernet2.predict(model, "b.avi", classes=["cat"])


def test_pseudo_labels_have_mask_areas_and_video_frames(tmp_path):
    model = FakeDetector(lambda image: [[10, 4, 50, 24, image.max() / 6, 0]], threshold=0.5)
    model.has_masks = True
    source = write_images(tmp_path / "in", 2)
    write_video(source / "clip.avi", 2)
    directory = centernet2.predict(model, source, output=tmp_path / "out", labels=True)
    content = json.loads((directory / "model_labelled.json").read_text())
    assert [entry["area"] for entry in content["annotations"]] == [400, 400]
    (split,) = load_dataset(directory / "model_labelled.json").splits.values()
    names = [os.path.basename(record["file_name"]) for record in split.records]
    assert names == ["01.png", "clip-000001.jpg"]


@pytest.mark.parametrize("has_masks", [False, True])
@pytest.mark.parametrize("label_format", [key for key in FORMATS if FORMATS[key].write])
def test_review_dataset_reads_back(label_format, has_masks, tmp_path):
    model = FakeDetector(
        lambda image: [[10, 4, 50, 24, image.mean() / 100, 1]], ["cat", "dog"], threshold=0.2
    )
    model.has_masks, source = has_masks, tmp_path / "in"
    source.mkdir()
    for name, level in {"a": 90, "b": 0, "c": 30}.items():
        cv2.imwrite(str(source / f"{name}.png"), make_gray_image(level))
    write_video(source / "d.avi", [make_gray_image(60)])
    directory = centernet2.predict(
        model, source, output=tmp_path / "out", label_format=label_format
    )
    assert [row[0][-5] for row in read_rows(directory / "review.csv")[1:]] == list("bcda")
    shutil.rmtree(source)
    dataset = load_dataset((directory / "dataset").rename(tmp_path / "moved"))
    dataset.raise_on_errors()
    (split,) = dataset.splits.values()
    records = {os.path.basename(record["file_name"]): record for record in split.records}
    if label_format == "coco":
        assert list(records) == ["b.png", "c.png", "d-000000.jpg", "a.png"]
    assert len(records) == 4 and not records.pop("b.png")["annotations"]
    for record in records.values():
        (annotation,) = record["annotations"]
        assert split.classes.names[annotation["category_id"]] == "dog"
        # Formats that store only a polygon derive the box from it.
        assert annotation["bbox"] in [
            pytest.approx([10, 4, right, 24], abs=1) for right in (50, 30 if has_masks else 50)
        ]
