"""Decoding the sources of `predict` into one ordered stream of frames."""

import itertools
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

from detectron2.config import CfgNode

from centernet2.data.image_io import count_pixels, read_image
from centernet2.data.intensity import IntensityRange
from centernet2.errors import DataError
from centernet2.inference.frame import Frame
from centernet2.inference.pages import has_pages, read_pages
from centernet2.inference.prefetch import map_with_prefetch
from centernet2.inference.reading import decode_reduced
from centernet2.inference.sources import RAW_SUFFIXES, Source
from centernet2.utils.logging import progress_bar

_PREFETCHED_FRAMES = 3


class SourceEnd(NamedTuple):
    """Follows the frames of a sequence, or replaces an unreadable image. `error` names the file."""

    error: str | None = None


SourceEvent = tuple[Source, Frame | SourceEnd]


def read_sources(
    sources: Sequence[Source], thread_count: int, cfg: CfgNode, needs_full_size: bool
) -> Generator[SourceEvent, None, None]:
    """Yield the frames of `sources` in order, with images prefetched by `thread_count` threads.

    Args:
        cfg: the model's config.
        needs_full_size: also decode in full the JPEG files that the model reads at a fraction.
    """
    intensity_range = cfg.INPUT.INTENSITY_RANGE
    with progress_bar(None, "Predicting", total=len(sources)) as bar:
        for is_video, group in itertools.groupby(sources, lambda source: source.is_video):
            if is_video:
                for source in group:
                    yield from _read_sequence(source, intensity_range)
                    bar.update()
                continue
            images = map_with_prefetch(
                lambda source: (source, _read_single_image(source, cfg, needs_full_size)),
                group,
                thread_count,
                get_pixel_count=lambda source: count_pixels(source.path),
            )
            with closing(images):
                for source, item in images:
                    if item is None:
                        yield from _read_sequence(source, intensity_range)
                    else:
                        yield source, item
                    del item  # It may be huge, and the next one too.
                    bar.update()


def _read_single_image(
    source: Source, cfg: CfgNode, needs_full_size: bool
) -> Frame | SourceEnd | None:
    """Return None for a file with several pages."""
    if source.path.suffix.lower() in RAW_SUFFIXES:  # Pillow would decode only its thumbnail.
        return SourceEnd(f"{source.label}: camera RAW is unsupported; convert it to TIFF or JPEG")
    if has_pages(source.path):
        return None
    reduced = decode_reduced(source.path, cfg)
    if reduced and not needs_full_size:
        return Frame(reduced.pixels, reduced=reduced)
    try:
        pixels = read_image(source.path, intensity_range=cfg.INPUT.INTENSITY_RANGE)
        return Frame(pixels, reduced=reduced)
    except DataError as error:
        return SourceEnd(str(error))


def _read_sequence(source: Source, intensity_range: IntensityRange) -> Iterator[SourceEvent]:
    with ExitStack() as stack:
        frame = None
        try:
            frames = _open_sequence(source, intensity_range, stack)
            for frame in progress_bar(frames, source.name.name, unit=" frames"):
                yield source, frame
        except DataError as error:
            end = SourceEnd(f"{source.label}: {error}")
            if source.address and frame is None:  # It is the only source, so there are no results.
                raise DataError(end.error) from None
        else:
            end = SourceEnd()
    yield source, end


def _open_sequence(
    source: Source, intensity_range: IntensityRange, stack: ExitStack
) -> Iterator[Frame]:
    if not source.is_video:
        pages = stack.enter_context(closing(read_pages(source.path, intensity_range)))
        return map(Frame, pages, itertools.count())
    from centernet2.inference import live, video

    if source.address is not None:
        return stack.enter_context(closing(live.read_stream(source, intensity_range)))
    container = stack.enter_context(video.open_video(source.path.absolute()))
    frames = stack.enter_context(closing(video.decode_video(container, intensity_range)))
    prefetched = map_with_prefetch(
        lambda _: next(frames, None), itertools.count(), _PREFETCHED_FRAMES, thread_count=1
    )
    # It is closed first, so the decoding thread has ended when the container is closed.
    return iter(stack.enter_context(closing(prefetched)).__next__, None)  # type: ignore[arg-type]
