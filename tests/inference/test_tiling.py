"""Tile layout, and merging the detections of tiles."""

import pickle

import pytest
import torch
from detectron2.structures import Boxes, Instances
from small_models import build_small_detector, make_image
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.ops import batched_nms

from centernet2 import model_zoo
from centernet2.inference import batching, pipeline, tiling
from centernet2.inference.tiling import compute_tiles, merge_tile_detections

SHAPE = (700, 1000)


def simulate_tile_detections(window, boxes, classes):
    """Return the detections of a perfect detector in the tile at `window`."""
    origin = torch.tensor(window[:2]).repeat(2)
    size = window[3] - window[1], window[2] - window[0]
    instances = Instances(size, pred_boxes=Boxes(boxes - origin), pred_classes=classes)
    instances.pred_boxes.clip(size)
    instances.scores, instances.box_masks = (
        0.6 + 0.4 * torch.rand(len(boxes)),
        torch.ones(len(boxes), 28, 28),
    )
    return instances[instances.pred_boxes.nonempty()]


def apply_nms(instances):
    return instances[
        batched_nms(instances.pred_boxes.tensor, instances.scores, instances.pred_classes, 0.5)
    ]


@pytest.mark.parametrize("seed", range(5))
def test_merging_restores_each_truncated_box_exactly_once(seed):
    torch.manual_seed(seed)
    windows = compute_tiles(SHAPE, model_zoo.get_config("CenterNet2_demo", ["TEST.TILE.SIZE", 200]))
    starts = 100 * torch.cartesian_prod(torch.arange(9.0), torch.arange(6.0)) + 100 * torch.rand(2)
    small = torch.cat([starts, starts + 15 + 75 * torch.rand(54, 2)], 1)
    boxes = torch.cat([small, torch.tensor([[30.0, 60, 940, 130], [100, 200, 600, 690]])])
    classes = torch.tensor([0] * 54 + [1, 1])
    instances = merge_tile_detections(
        [simulate_tile_detections(w, boxes, classes) for w in windows], windows, SHAPE, apply_nms
    )
    distances = (boxes[:, None] - instances.pred_boxes.tensor).abs().amax(2)
    assert len(instances) == len(boxes) and distances.amin(1).max() < 0.01
    assert (instances.box_masks > 0.5).float().mean((1, 2)).min() > 0.95


def test_tiles_cover_image_and_small_image_has_one_tile():
    cfg = model_zoo.get_config("CenterNet2_demo", ["TEST.TILE.SIZE", 200])
    covered = torch.zeros(201, 777, dtype=torch.bool)
    for x1, y1, x2, y2 in compute_tiles(covered.shape, cfg):
        covered[y1:y2, x1:x2] = (x2 - x1, y2 - y1) == (200, 200)
    assert covered.all() and compute_tiles((50, 200), cfg) == [[0, 0, 200, 50]]


def build_instances(boxes, scores, size=(200, 200)):
    return Instances(
        size,
        pred_boxes=Boxes(torch.tensor(boxes, dtype=torch.float32).view(-1, 4)),
        scores=torch.tensor(scores),
        pred_classes=torch.zeros(len(scores), dtype=torch.int64),
        box_masks=torch.ones(len(scores), 4, 4),
    )


def test_small_object_in_two_tiles_is_reported_once_and_its_neighbor_is_kept():
    left = build_instances([[160, 50, 172, 62], [163, 50, 175, 62]], [0.9, 0.8])
    right = build_instances([[9, 51, 21, 63], [14, 51, 26, 63]], [0.7, 0.85])
    windows = [[0, 0, 200, 200], [150, 0, 350, 200]]
    instances = merge_tile_detections([left, right], windows, (200, 350), lambda items: items)
    assert instances.scores.tolist() == pytest.approx([0.9, 0.85])


def test_tiles_without_detections_merge_to_none():
    windows, empty = [[0, 0, 200, 200], [150, 0, 350, 200]], build_instances([], [])
    instances = merge_tile_detections([empty, empty], windows, (200, 350), apply_nms)
    assert instances.box_masks.shape == (0, 4, 4)
    assert instances.get_fields().keys() == empty.get_fields().keys()


def test_further_level_supplies_only_large_objects_and_replaces_their_fragments():
    cfg = model_zoo.get_config("CenterNet2_demo", ["TEST.TILE.SIZE", 200, "TEST.TILE.LEVELS", 5])
    windows = compute_tiles((200, 350), cfg)
    assert windows == [[0, 0, 200, 200], [150, 0, 350, 200], [0, 0, 350, 200]]
    fragment = build_instances([[120, 40, 200, 150]], [0.9])
    whole = build_instances([[100, 30, 300, 170], [5, 5, 15, 15]], [0.8, 0.9], (200, 350))
    per_tile = [fragment, build_instances([], []), whole]
    instances = merge_tile_detections(per_tile, windows, (200, 350), apply_nms)
    assert instances.pred_boxes.tensor.tolist() == [[100, 30, 300, 170]]


def test_chunked_nms_equals_nms_of_the_whole_image():
    torch.manual_seed(0)
    starts = 900 * torch.rand(3000, 2) - 30
    instances = Instances(
        SHAPE,
        pred_boxes=Boxes(torch.cat([starts, starts + 30 + 20 * torch.rand(3000, 2)], 1)),
        scores=torch.rand(3000),
        pred_classes=torch.randint(2, (3000,)),
    )
    actual = tiling._apply_local_nms(instances, 200, apply_nms, 0.5)
    assert len(actual) < 2700 and torch.equal(actual.scores, apply_nms(instances).scores)


class ElementCounter(TorchDispatchMode):
    """Counts the elements of all new tensors: a measure of work that does not depend on timing."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        is_new = not operator.is_view and all(result is not argument for argument in args)
        if isinstance(result, torch.Tensor) and is_new:
            self.count += result.numel()
        return result


def test_merging_work_is_linear_in_the_tile_count_and_shows_progress(monkeypatch):
    labels, counts_per_tile = [], []
    monkeypatch.setattr(tiling, "progress_bar", lambda items, label: labels.append(label) or items)
    cfg = model_zoo.get_config("CenterNet2_demo", ["TEST.TILE.SIZE", 200])
    tile = build_instances([[80, 80, 110, 110], [170, 20, 200, 50], [0, 20, 70, 50]], [0.9] * 3)
    for side in (950, 2150):
        windows = compute_tiles((side, side), cfg)
        with ElementCounter() as counter:
            merge_tile_detections([tile] * len(windows), windows, (side, side), apply_nms, 0.5)
        counts_per_tile.append(counter.count / len(windows))
    assert counts_per_tile[1] < 1.25 * counts_per_tile[0] and "Merging tiles" in labels


def test_tiled_masks_take_memory_per_detection_and_not_per_pixel(monkeypatch):
    overrides = {"TEST.TILE.ENABLED": True, "TEST.TILE.SIZE": 96, "MODEL.MASK_ON": True}
    detector, image = build_small_detector("CenterNet2", "cpu", overrides), make_image(160, 230)
    detector.model.roi_heads.mask_head.predictor.weight.data *= 1000
    expected = detector(image, 0)
    progress = []
    monkeypatch.setattr(pipeline, "_MAX_TILES_WITH_FLOAT_MASKS", 0)
    monkeypatch.setattr(
        batching, "progress_bar", lambda items, _, **options: progress.append(options) or items
    )
    actual = detector(image, 0)
    assert progress == [{"total": 6, "initial": 1}]
    assert len(pickle.dumps(actual)) < 1000 * len(actual) < actual.pred_masks.numel() / 30
    assert torch.equal(actual.pred_boxes.tensor, expected.pred_boxes.tensor)
    differences = (actual.pred_masks != expected.pred_masks).sum()
    assert differences < 0.01 * expected.pred_masks.sum()
