"""Running a detector on sources, into a claimed output directory, from where it last stopped."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import torch
from detectron2.structures import Instances

from centernet2.classes import Classes
from centernet2.errors import ConfigError
from centernet2.inference import model_labels
from centernet2.inference.batching import map_split_items
from centernet2.inference.decoding import SourceEnd, SourceEvent, read_sources
from centernet2.inference.detector import Detector
from centernet2.inference.frame import Frame
from centernet2.inference.frame_records import FrameRecord, read_frame_records, unpack_instances
from centernet2.inference.prediction_writer import OutputPaths, PredictionWriter
from centernet2.inference.prefetch import DECODER_THREADS
from centernet2.inference.result_tables import (
    COUNTS_NAME,
    PREDICTIONS_NAME,
    TRACKS_NAME,
    ResultTables,
    write_tracks,
)
from centernet2.inference.sources import Source
from centernet2.inference.tracking import LOW_SCORE_THRESHOLD, ObjectTracker
from centernet2.modeling.postprocessing import rescale_detections
from centernet2.utils.logging import logger
from centernet2.visualization.fonts import build_legend

_PICTURES_NAME, _FRAMES_NAME = "pictures", "frames"


@dataclass(frozen=True)
class PredictionOptions:
    """The arguments of `centernet2.predict` that its results depend on.

    Attributes:
        thresholds: per class of the model. 1 excludes a class.
        threshold_description: for messages and the pseudo-labels.
        classes: the selected classes.
    """

    thresholds: list[float]
    threshold_description: str
    classes: Classes
    pictures: bool
    track: bool
    labels: bool
    label_format: str | None

    @property
    def output_names(self) -> list[str]:
        """The files and directories that the job may write."""
        names = [PREDICTIONS_NAME, COUNTS_NAME]
        names += [_PICTURES_NAME] * self.pictures + [TRACKS_NAME] * self.track
        if self.label_format:
            return [*names, model_labels.DATASET_NAME, model_labels.REVIEW_NAME]
        return names + [model_labels.PSEUDO_LABELS_NAME, _FRAMES_NAME] * self.labels


class PredictionJob:
    """One call of `predict`.

    Args:
        directory: the output directory.
        progress_directory: an existing directory, with the cache of an interrupted job or without.

    Raises:
        ConfigError: the cache has results of a file that is not among `sources` or has changed.
    """

    def __init__(
        self,
        detector: Detector,
        sources: Sequence[Source],
        options: PredictionOptions,
        directory: Path,
        progress_directory: Path,
    ) -> None:
        self._detector, self._sources, self._options = detector, sources, options
        self._directory, self._progress_directory = directory, progress_directory
        self._frames_directory = (
            progress_directory if options.label_format else directory
        ) / _FRAMES_NAME
        self._intensity_range = detector.cfg.INPUT.INTENSITY_RANGE
        self._thresholds = torch.tensor(options.thresholds)
        self._tracker: ObjectTracker | None = None
        self._tracked_source: Source | None = None
        self._errors: list[str] = []
        self._remaining_sources = self._find_remaining_sources()

    def run(self) -> list[str]:
        """Write all outputs, and return the messages about unreadable files."""
        options, directory = self._options, self._directory
        file_labels = [source.label for source in self._sources]
        tables = ResultTables(directory, options.classes.names, file_labels, self._read_records())
        paths = OutputPaths(
            self._progress_directory,
            directory / _PICTURES_NAME if options.pictures else None,
            self._frames_directory if options.labels or options.label_format else None,
            extracts_empty_frames=bool(options.label_format),
        )
        try:
            with (
                closing(
                    PredictionWriter(paths, tables, self._detector.classes, self._sources)
                ) as writer,
                closing(
                    read_sources(
                        self._remaining_sources,
                        DECODER_THREADS,
                        self._detector.cfg,
                        options.pictures,
                    )
                ) as events,
            ):
                self._replay_cached_frames(events, writer)
                self._process_events(events, writer)
        except BaseException as error:
            if not tables.frame_count:
                tables.remove()
            elif not self._sources[0].address:
                logger.info(f"The finished results are in {directory}. --resume completes them.")
            if tables.frame_count and isinstance(error, KeyboardInterrupt):
                self._write_summaries(tables)
            raise
        self._write_summaries(tables)
        if options.label_format:
            model_labels.write_review_dataset(
                directory,
                self._read_records(),
                options.classes,
                self._frames_directory,
                options.label_format,
                self._intensity_range,
            )
        return self._errors

    def _read_records(self) -> Iterator[FrameRecord]:
        return read_frame_records(self._progress_directory)

    def _find_remaining_sources(self) -> list[Source]:
        """Return the unfinished sources, the partially cached one first."""
        remaining, last_record = {source.label: source for source in self._sources}, None
        for record in self._read_records():
            source = remaining.get(record.file)
            if source is None or source.get_version() != record.version:
                raise ConfigError(
                    f"{self._directory} has results for {record.file}, which has changed or is not "
                    "among the sources. Choose another output directory."
                )
            if record.is_last:
                del remaining[record.file]
            self._errors += [record.error] if record.error else []
            last_record = record
        first_label = last_record.file if last_record else None
        return sorted(remaining.values(), key=lambda source: source.label != first_label)

    def _replay_cached_frames(
        self, events: Iterator[SourceEvent], writer: PredictionWriter
    ) -> None:
        """Track and draw the cached frames again, since neither state can be saved in a file."""
        labels = [source.label for source in self._remaining_sources[:1]]
        # No record is appended while the cache is being read.
        records = (record for record in self._read_records() if record.file in labels)
        for record, (source, frame) in zip(records, events, strict=False):
            if not isinstance(frame, Frame):
                raise ConfigError(f"{source.label} has fewer frames than in the interrupted job.")
            self._add_frame(writer, source, frame, unpack_instances(record), is_cached=True)

    def _process_events(self, events: Iterable[SourceEvent], writer: PredictionWriter) -> None:
        # The model reads ahead, so each end waits here for the frames before it. None is a frame.
        pending: deque[tuple[Source, SourceEnd] | None] = deque()

        def is_frame(event: SourceEvent) -> bool:
            source, item = event
            pending.append((source, item) if isinstance(item, SourceEnd) else None)
            return isinstance(item, Frame)

        def write_pending_ends() -> None:
            while pending and (event := pending[0]) is not None:
                pending.popleft()
                writer.end_source(event[0], event[1].error)
                self._errors += [event[1].error] if event[1].error else []

        thresholds = self._thresholds
        if self._options.track:
            thresholds = thresholds.where(
                thresholds >= 1, thresholds.clamp(max=LOW_SCORE_THRESHOLD)
            )
        batch_size = 1 if self._sources[0].address else None
        for (source, frame), (instances,) in map_split_items(
            lambda images: self._detector.detect_all(images, thresholds, batch_size=batch_size),
            filter(is_frame, events),
            lambda event: [event[1].model_input.pixels],  # type: ignore[union-attr]
        ):
            write_pending_ends()
            pending.popleft()
            assert isinstance(frame, Frame)
            if frame.reduced:
                instances = rescale_detections(instances, *frame.reduced.shape)
            self._add_frame(writer, source, frame, instances)
            del frame  # Free it before the next one is decoded.
        write_pending_ends()

    def _add_frame(
        self,
        writer: PredictionWriter,
        source: Source,
        frame: Frame,
        model_output: Instances,
        is_cached: bool = False,
    ) -> None:
        instances = model_output
        if self._options.track:
            if self._tracker is None or source != self._tracked_source:
                self._tracker = ObjectTracker(self._thresholds, frame.timing)
                self._tracked_source = source
            instances = self._tracker.update(model_output, frame.timing)
        writer.add_frame(source, frame, instances, model_output, is_cached)

    def _write_summaries(self, tables: ResultTables) -> None:
        options, directory = self._options, self._directory
        if options.pictures and (legend := build_legend(self._detector.classes.names)):
            (directory / _PICTURES_NAME).mkdir(exist_ok=True)
            legend_path = directory / _PICTURES_NAME / "legend.txt"
            legend_path.write_text("\n".join(legend) + "\n", encoding="utf-8")
        if options.labels and not options.label_format:
            model_labels.write_pseudo_labels(
                directory,
                self._read_records(),
                options.classes,
                self._frames_directory,
                options.threshold_description,
            )
        logger.info(
            f"Wrote {tables.detection_count:,} detections above {options.threshold_description}, "
            f"in {tables.frame_count:,} images or frames, to {directory}."
        )
        if options.track:
            counts = write_tracks(directory, self._read_records())
            summary = ", ".join(f"{name} {count}" for name, count in counts.most_common())
            logger.info(f"Distinct objects in two or more frames: {summary or 'none'}.")
