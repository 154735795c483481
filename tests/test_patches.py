import os
import selectors

from centernet2 import patches


def test_hub_timeouts_fit_a_selector(monkeypatch):
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "1500000000")
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "300")
    patches.clamp_hub_timeouts()
    assert os.environ["HF_HUB_DOWNLOAD_TIMEOUT"] == "300"
    read_end, write_end = os.pipe()
    with selectors.DefaultSelector() as selector, open(read_end), open(write_end, "w") as pipe:
        selector.register(pipe, selectors.EVENT_WRITE)
        assert selector.select(int(os.environ["HF_HUB_ETAG_TIMEOUT"]))
