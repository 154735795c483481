"""Pretrained models by name, from a local server or directory in place of the published hosts."""

import io
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import small_detic
import torch

from centernet2 import model_zoo
from centernet2.checkpoint import download, find_checkpoint, read_checkpoint
from centernet2.checkpoint.published import PUBLISHED_MODELS
from centernet2.cli import main
from centernet2.errors import WeightsError

NAME = "CenterNet2_R2-101-DCN-BiFPN_4x+4x_1560_ST"


def serialize(content):
    buffer = io.BytesIO()
    torch.save(content, buffer)
    return buffer.getvalue()


CHECKPOINT = serialize({"model": {"weight": torch.arange(400_000.0)}})


class MirrorHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, byte_range = self.server, self.headers["Range"]
        server.requests.append((self.path, byte_range))
        time.sleep(server.delay)
        start = int(byte_range[6:-1]) if byte_range and server.supports_ranges else 0
        size = len(server.body)
        self.send_response(206 if start else server.status)
        self.send_header("Content-Length", str(size - start))
        if start:
            self.send_header("Content-Range", f"bytes {start}-{size - 1}/{size}")
        self.end_headers()
        try:
            self.wfile.write(server.body[start : server.disconnect_offset])
        except ConnectionError:  # A resuming client closes its first request.
            return

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def isolate_cache_and_mirror(tmp_path, monkeypatch):
    monkeypatch.setenv("CENTERNET2_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CENTERNET2_MIRROR", str(tmp_path))
    monkeypatch.setattr(download, "_RETRY_COUNT", 0)


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), MirrorHandler) as server:
        vars(server).update(body=CHECKPOINT, status=200, requests=[], delay=0)
        vars(server).update(supports_ranges=True, disconnect_offset=None)
        monkeypatch.setenv("CENTERNET2_MIRROR", f"http://127.0.0.1:{server.server_port}/zoo/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_every_published_model_has_a_config_and_its_own_url(monkeypatch):
    monkeypatch.delenv("CENTERNET2_MIRROR")
    assert {model.config for model in PUBLISHED_MODELS.values()} <= {*model_zoo.get_config_names()}
    urls = set(map(model_zoo.get_checkpoint_url, PUBLISHED_MODELS))
    assert (len(urls), sum("drive.google.com" in url for url in urls)) == (28, 13)
    manual = (Path(__file__).parents[1] / "docs/model-zoo.md").read_text()
    assert [name for name in PUBLISHED_MODELS if f"`{name}`" not in manual] == []


def test_concurrent_callers_share_one_download(server):
    server.delay = 0.1
    with ThreadPoolExecutor(4) as pool:
        (path,) = set(pool.map(find_checkpoint, [NAME] * 4))
    assert path.read_bytes() == CHECKPOINT
    assert server.requests == [(f"/zoo/{NAME}.pth", None)]


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_interrupted_download_is_completed_by_the_next_call(server, supports_ranges):
    server.supports_ranges, server.disconnect_offset = supports_ranges, 1_200_000
    with pytest.raises(WeightsError, match="Run the command again"):
        find_checkpoint(NAME)
    assert not download.get_cache_path(NAME).exists()
    server.disconnect_offset = None
    assert find_checkpoint(NAME).read_bytes() == CHECKPOINT
    assert any(byte_range and int(byte_range[6:-1]) > 1e6 for _, byte_range in server.requests)


@pytest.mark.parametrize(
    ("status", "body", "cause"),
    [
        (404, b"", "404"),
        (200, b"<html>Quota exceeded</html>", "web page"),
        (200, CHECKPOINT[:1000], "truncated"),
        (200, serialize({"model": Path("weights")}), "would run code"),
    ],
    ids=["missing", "web-page", "truncated", "code"],
)
def test_invalid_download_is_explained_and_not_cached(server, status, body, cause):
    server.status, server.body = status, body
    with pytest.raises(WeightsError, match=cause) as error:
        find_checkpoint(NAME)
    assert model_zoo.get_checkpoint_url(NAME) in str(error.value)
    assert f"manually and save it as {download.get_cache_path(NAME)}" in str(error.value)
    server.status, server.body = 200, CHECKPOINT
    assert find_checkpoint(NAME).read_bytes() == CHECKPOINT


def test_local_file_takes_precedence_and_typo_is_explained(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(NAME).write_bytes(CHECKPOINT)
    assert find_checkpoint(NAME) == Path(NAME)
    with pytest.raises(WeightsError, match=r"mean CenterNet2_R50_1x\? `centernet2 models`"):
        find_checkpoint("CenterNet2_R50")
    with pytest.raises(WeightsError, match="no published checkpoint"):
        model_zoo.get("CenterNet2_demo", trained=True)


def test_get_loads_the_published_weights(tmp_path, monkeypatch):
    path, get_config = small_detic.write_small_checkpoint(tmp_path), model_zoo.get_config
    monkeypatch.setattr(model_zoo, "get_config", lambda name, _: get_config(name, small_detic.OPTS))
    model = model_zoo.get(small_detic.NAME, trained=True)
    torch.testing.assert_close(model.state_dict(), read_checkpoint(path).weights)


def test_commands_download_once_and_then_work_offline(server, scenes, tmp_path, capsys):
    name, opts = small_detic.NAME, list(map(str, small_detic.OPTS))
    server.body = small_detic.write_small_checkpoint(tmp_path).read_bytes()
    image = str(next(scenes.rglob("*.[jp][pn]g")))

    def predict(directory, *options):
        options = [*options, "--threshold", "0.02", "--output", str(tmp_path / directory)]
        main(["predict", name, image, *opts, *options])
        rows = json.loads((tmp_path / directory / "predictions.json").read_text())
        return {row["class_name"] for row in rows}

    assert predict("online") and not any(map(str.isdecimal, predict("again")))
    server.status = 503
    assert predict("offline", "--vocabulary", "person, Teddy Bear") == {"person", "Teddy Bear"}
    assert len(server.requests) == 1
    capsys.readouterr()
    main(["models", "--json"])
    assert [row["name"] for row in json.loads(capsys.readouterr().out) if row["cached"]] == [name]
