import html
import json
import re
import shutil
import subprocess

import pytest

import centernet2
from centernet2 import Detector
from centernet2.classes import Classes

MARKUP = "<img src=x onerror=document.write('ran')>$\\frac$ &amp; 猫"


@pytest.fixture(scope="module")
def report(trained, scenes, tmp_path_factory):
    directory, detector = tmp_path_factory.mktemp("report"), Detector.load(trained)
    content = json.loads((scenes / "valid/_annotations.coco.json").read_text())
    for image in content["images"]:
        name = f"<b>{image['file_name']}"
        image["file_name"] = str(
            shutil.copy(scenes / "valid" / image["file_name"], directory / name)
        )
    content["categories"][0]["name"] = MARKUP
    content["categories"].append({"id": 99, "name": "unknown to the model"})
    content["annotations"][0]["category_id"] = 99
    (directory / "labels.json").write_text(json.dumps(content))
    detector.classes = Classes((MARKUP, *detector.class_names[1:]), detector.classes.ids)
    centernet2.evaluate(detector, directory / "labels.json", output=directory)
    return directory / "report.html"


def assert_names_are_escaped(page):
    assert "<img src=x" not in page and "<b>0" not in page
    assert MARKUP in html.unescape(page) and "<b>000" in html.unescape(page)
    assert re.search(r"never detected:[^<]*unknown to the model", page)


def test_report_is_self_contained_and_escapes_names(report, trained):
    assert_names_are_escaped(page := report.read_text(encoding="utf-8"))
    assert "<th>Parameters</th>" in page
    page = (trained.folder / "report.html").read_text(encoding="utf-8")
    sources = re.findall(r'(?:src|href)="(.{15})', page)
    assert set(sources) == {"data:image/svg+", "data:image/jpeg"}
    assert f"<td>{trained.scores['bbox']['AP']:.1f}</td>" in page


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_browser_renders_names_as_text(report, tmp_path):
    flags = "--headless --no-sandbox --disable-gpu --disable-quic --no-first-run --disable-sync"
    flags += " --disable-background-networking --disable-component-update --dump-dom"
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path}", report.as_uri()]
    assert_names_are_escaped(
        subprocess.run(command, capture_output=True, timeout=120).stdout.decode()
    )
