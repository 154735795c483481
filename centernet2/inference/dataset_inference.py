"""Distributed inference on a dataset split, which streams COCO results and can be resumed."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from detectron2.structures import Boxes, Instances

from centernet2.data import Split
from centernet2.data.dataset import Record
from centernet2.data.dataset_mapper import read_record_image
from centernet2.data.image_io import BgrImage
from centernet2.errors import ConfigError
from centernet2.evaluation.limits import DetectionLimits, TopKPerClass
from centernet2.evaluation.result_encoder import ResultEncoder
from centernet2.inference import Detector
from centernet2.inference.batching import map_split_items
from centernet2.inference.prefetch import DECODER_THREADS, map_with_prefetch
from centernet2.utils.distributed import map_distributed
from centernet2.utils.logging import progress_bar
from centernet2.utils.progress_cache import resume_from_cache

_MASK_CHUNK_SIZE = 2048


class _Task(NamedTuple):
    """One image of the split. `image` is None for a job that needs no pixels."""

    record: Record
    image: Any
    argument: Any


@dataclass
class DatasetInference:
    """Distributed inference on a split. All ranks must consume `iterate_results`; rank 0 yields.

    Attributes:
        encode: converts an image's detections to COCO results.
        cache_directory: on rank 0, where finished results are kept, so that a rerun resumes.
        use_gt_centers: give a triplet model the ground-truth box centers as its center keypoints.
    """

    detector: Detector
    split: Split
    encode: ResultEncoder
    cache_directory: Path | None = None
    use_gt_centers: bool = False

    def iterate_results(self, limits: DetectionLimits) -> Iterator[bytes]:
        """Yield each image's detections as a JSON list.

        If `limits` sets none, the config's limit per image applies; -1 removes it.
        """
        if limits.per_class is None:
            return self._map_images("results", self._detect, lambda index: limits.per_image)
        if self.detector.cfg.TEST.TILE.ENABLED and self.detector.cfg.MODEL.MASK_ON:
            raise ConfigError(
                "A per-class limit, as in AP-fixed, cannot be combined with masks in tiles."
            )
        return self._run_with_class_limit(limits.per_class)

    def _run_with_class_limit(self, max_detections: int) -> Iterator[bytes]:
        """Select each class's top `max_detections` over the split, then predict their masks."""
        top_detections = TopKPerClass(len(self.detector.classes), max_detections)
        for rows in self._map_images(
            "candidates", self._detect_candidates, lambda index: top_detections.score_thresholds
        ):
            content = msgspec.json.decode(rows, type=bytes)
            top_detections.add_image(np.frombuffer(content, np.float32).reshape(-1, 6))
        rows_by_image = top_detections.group_by_image()
        needs_pixels = self.detector.cfg.MODEL.MASK_ON
        encode_images = functools.partial(itertools.starmap, self._encode_selected)
        yield from self._map_images(
            "results", encode_images, rows_by_image.__getitem__, needs_pixels
        )

    def _detect(self, tasks: Iterable[_Task]) -> Iterator[bytes]:
        for max_detections, group in itertools.groupby(tasks, lambda task: task.argument):
            for task, instances in self._run_detector(group, max_detections=max_detections):
                yield msgspec.json.encode(self.encode(instances, task.record["image_id"]))

    def _detect_candidates(self, tasks: Iterable[_Task]) -> Iterator[bytes]:
        for batch in itertools.batched(tasks, self.detector.get_batch_size()):
            # Thresholds only rise, so those of the first image are valid for the whole batch.
            thresholds = torch.from_numpy(batch[0].argument)
            for _, instances in self._run_detector(
                batch, threshold=thresholds, max_detections=-1, masks=False
            ):
                columns = instances.pred_boxes.tensor, instances.scores, instances.pred_classes
                yield msgspec.json.encode(torch.column_stack(columns).float().numpy().tobytes())

    def _run_detector(
        self, tasks: Iterable[_Task], **options: Any
    ) -> Iterator[tuple[_Task, Instances]]:
        if self.use_gt_centers:
            for task in tasks:
                yield (
                    task,
                    self.detector.detect(
                        task.image, centers=self._get_gt_centers(task.record), **options
                    ),
                )
            return
        detect_all = functools.partial(self.detector.detect_all, **options)
        for task, (instances,) in map_split_items(detect_all, tasks, lambda task: [task.image]):
            yield task, instances

    def _get_gt_centers(self, record: Record) -> torch.Tensor:
        labels = self.encode.model_labels
        rows = [
            [*np.reshape(item["bbox"], (2, 2)).mean(0), labels[item["category_id"]]]
            for item in record["annotations"]
            if item["category_id"] in labels and not item["iscrowd"]
        ]
        return torch.tensor(rows, dtype=torch.float32).view(-1, 3)

    def _encode_selected(self, record: Record, image: BgrImage | None, rows: np.ndarray) -> bytes:
        entries = []
        for start in range(0, len(rows), _MASK_CHUNK_SIZE):
            chunk = torch.from_numpy(rows[start : start + _MASK_CHUNK_SIZE])
            instances = Instances(
                (record["height"], record["width"]),
                pred_boxes=Boxes(chunk[:, :4]),
                scores=chunk[:, 4],
                pred_classes=chunk[:, 5].long(),
            )
            if image is not None:
                instances.box_masks = self.detector.segment(image, instances)
            entries += self.encode(instances, record["image_id"])
        return msgspec.json.encode(entries)

    def _map_images(
        self,
        name: str,
        job: Callable[[Iterable[_Task]], Iterator[bytes]],
        get_argument: Callable[[int], Any],
        needs_pixels: bool = True,
    ) -> Iterator[bytes]:
        """Stream each image through `job`, with the `get_argument(index)` that rank 0 computes."""
        records = self.split.records

        def load_task(task: tuple[int, Any]) -> _Task:
            record = records[task[0]]
            intensity_range = self.detector.cfg.INPUT.INTENSITY_RANGE
            image = read_record_image(record, intensity_range) if needs_pixels else None
            return _Task(record, image, task[1])

        def count_pixels(task: tuple[int, Any]) -> int:
            return records[task[0]]["height"] * records[task[0]]["width"]

        def run_tasks(tasks: Iterable[tuple[int, Any]]) -> Iterator[bytes]:
            prefetch_count = max(self.detector.get_batch_size(), 2)
            thread_count = min(prefetch_count, DECODER_THREADS)
            return job(
                map_with_prefetch(load_task, tasks, prefetch_count, thread_count, count_pixels)
            )

        def run_remaining(done_count: int) -> Iterable[bytes]:
            tasks = ((index, get_argument(index)) for index in range(done_count, len(records)))
            label = f"Finding {name}"
            return progress_bar(
                map_distributed(run_tasks, tasks), label, total=len(records), initial=done_count
            )

        return resume_from_cache(
            self.cache_directory / f"{name}.jsonl" if self.cache_directory else None, run_remaining
        )
