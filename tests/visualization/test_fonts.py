"""Class names outside the default font are drawn in a system font, or as numbers with a legend."""

import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, Instances
from fake_detector import FakeDetector, write_images
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen

from centernet2 import predict
from centernet2.visualization import fonts
from centernet2.visualization.draw import draw_instances


@pytest.fixture
def class_names(sample_data):
    path = sample_data.parent / "cases/cjk-class-names/classes.txt"
    return path.read_text(encoding="utf-8").split()


@pytest.fixture
def system_fonts(monkeypatch):
    """The list of installed font files, which starts empty."""
    paths, caches = [], (fonts._find_font, fonts.render_text, fonts._log_legend)
    monkeypatch.setattr(fonts, "_list_system_fonts", lambda: paths)
    for function in caches:
        function.cache_clear()
    yield paths
    for function in caches:
        function.cache_clear()


def write_font(path, characters):
    """Write a font that draws each of `characters` as a filled square."""
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    for point in ((0, 800), (1000, 800), (1000, 0)):
        pen.lineTo(point)
    pen.closePath()
    glyphs = {".notdef": TTGlyphPen(None).glyph(), "space": TTGlyphPen(None).glyph()}
    glyphs["square"] = pen.glyph()
    builder = FontBuilder(1000)
    builder.setupGlyphOrder(list(glyphs))
    builder.setupCharacterMap({32: "space"} | dict.fromkeys(map(ord, characters), "square"))
    builder.setupGlyf(glyphs)
    builder.setupHorizontalMetrics(dict.fromkeys(glyphs, (1000, 0)))
    builder.setupHorizontalHeader(ascent=1500, descent=-500)
    builder.setupNameTable({"familyName": "Squares", "styleName": "Regular"})
    builder.save(path)
    return str(path)


def draw_labels(class_names):
    boxes = Boxes(
        torch.tensor([[0.0, 30, 90, 60]])
        + 200 * torch.arange(3)[:, None] * torch.tensor([1, 0, 1, 0])
    )
    instances = Instances(
        (99, 640), pred_boxes=boxes, pred_classes=torch.arange(3), scores=torch.ones(3)
    )
    return draw_instances(np.zeros((99, 640, 3), np.uint8), instances, class_names)


def test_name_without_a_font_is_drawn_as_a_number_with_one_legend(
    class_names, system_fonts, monkeypatch
):
    warnings = []
    monkeypatch.setattr(fonts.logger, "warning", warnings.append)
    for _ in range(2):
        assert np.array_equal(draw_labels(class_names), draw_labels(["class 0", *class_names[1:]]))
    assert len(warnings) == 1 and warnings[0].endswith("\n  class 0: 螺丝")


def test_name_is_drawn_in_the_system_font_that_has_it(class_names, system_fonts, tmp_path):
    (tmp_path / "corrupt.ttf").write_text("not a font")
    system_fonts.append(str(tmp_path / "corrupt.ttf"))
    system_fonts += [write_font(tmp_path / "a.ttf", "螺"), write_font(tmp_path / "b.ttf", "螺丝")]
    assert fonts.build_legend(class_names) == []
    assert (fonts.render_text("螺丝", 20) == 255).sum() == 2 * 20 * 16
    assert not np.array_equal(draw_labels(class_names), draw_labels(["class 0", *class_names[1:]]))


def test_predict_writes_the_legend_beside_its_pictures(class_names, system_fonts, tmp_path):
    images = write_images(tmp_path / "images", 1)
    output = predict(FakeDetector(names=class_names), images, output=tmp_path / "output")
    assert (output / "pictures/legend.txt").read_text(encoding="utf-8") == "class 0: 螺丝\n"
