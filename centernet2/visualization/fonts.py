"""Renders label text in a font that has its characters."""

import functools
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.ft2font import FT2Font
from PIL import Image, ImageDraw, ImageFont

from centernet2.errors import format_truncated_list
from centernet2.utils.logging import logger

# Matplotlib's font, because Pillow's default has no accented letters.
_DEFAULT_FONT = str(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"))
_STYLE_WORDS = ("serif", "mono", "bold", "black", "light", "thin", "italic", "oblique")


def get_class_label(label: int, class_names: Sequence[str]) -> str:
    """Return the name of class `label`, or else its number if no installed font can draw it."""
    name = " ".join(class_names[label].split())
    if _find_font(name):
        return name
    _log_legend(tuple(class_names))
    return f"class {label}"


def build_legend(class_names: Sequence[str]) -> list[str]:
    """Return a line such as "class 3: NAME" for each class that is drawn as its number."""
    names = (" ".join(name.split()) for name in class_names)
    return [f"class {label}: {name}" for label, name in enumerate(names) if not _find_font(name)]


@functools.lru_cache(16)
def _log_legend(class_names: tuple[str, ...]) -> None:
    logger.warning(
        "No installed font has the characters of these class names, so their labels are numbers. "
        "Install one, such as a Noto font, to draw the names.\n  "
        + format_truncated_list(build_legend(class_names), 100, "\n  ")
    )


@functools.lru_cache(1024)
def render_text(text: str, size: int) -> np.ndarray:
    """Return the uint8 coverage [H, W] of one line of `text`. H depends only on the font `size`."""
    font = _load_font(_find_font(text) or _DEFAULT_FONT, size)
    ascent, descent = _load_font(_DEFAULT_FONT, size).getmetrics()
    text_mask = Image.new("L", (round(font.getlength(text)), ascent + descent))
    ImageDraw.Draw(text_mask).text((0, ascent), text, fill=255, font=font, anchor="ls")
    return np.asarray(text_mask)


@functools.lru_cache(64)
def _load_font(path: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size)


@functools.lru_cache(65536)
def _find_font(text: str) -> str | None:
    """Return the path of the first font that has all printable characters of `text`, if any."""
    codes = {ord(character) for character in text if character.isprintable()}
    if text.isascii() or _has_characters(_DEFAULT_FONT, codes):
        return _DEFAULT_FONT
    return next((path for path in _list_system_fonts() if _has_characters(path, codes)), None)


def _has_characters(path: str, codes: set[int]) -> bool:
    with suppress(OSError, RuntimeError):  # FreeType cannot read the file.
        font = FT2Font(path)
        # "Last Resort" has a placeholder for every character.
        is_usable = font.scalable and "lastresort" not in font.family_name.lower().replace(" ", "")
        return is_usable and all(map(font.get_char_index, codes))
    return False


@functools.cache
def _list_system_fonts() -> list[str]:
    """Return the installed fonts' paths, with regular sans-serif ones first."""
    from matplotlib import font_manager  # Slow to import, and most class names do not need it.

    def count_style_words(path: str) -> int:
        return sum(word in Path(path).name.lower() for word in _STYLE_WORDS)

    return sorted(sorted(font_manager.findSystemFonts()), key=count_style_words)
