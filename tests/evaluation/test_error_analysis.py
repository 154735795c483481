import numpy as np
import pytest

from centernet2.evaluation.box_arrays import BoxArrays
from centernet2.evaluation.error_analysis import UNMATCHED, analyze_errors, find_best_threshold
from centernet2.evaluation.ground_truth import GroundTruth
from centernet2.schemas.coco import Annotation, AnnotationFile, Category, Image


@pytest.mark.parametrize("seed", range(10))
def test_best_threshold_equals_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    scores = np.sort(rng.integers(1, 20, 40) / 20)[::-1]
    is_true_positive = rng.uniform(size=40) < scores

    def compute_f1(threshold):
        return 2 * is_true_positive[scores > threshold].sum() / (30 + (scores > threshold).sum())

    assert compute_f1(find_best_threshold(scores, is_true_positive, 30)) == max(
        map(compute_f1, [0, *scores])
    )


def test_each_error_type_is_classified():
    def make_square(index, shift=0):
        return (100 * index + shift, 0, 50, 50)

    objects = [Annotation(7, 1, make_square(index)) for index in range(5)]
    objects += [Annotation(7, 2, make_square(5)), Annotation(7, 1, make_square(6), iscrowd=1)]
    ground_truth = GroundTruth(
        AnnotationFile([Image(7, 99, 999), Image(8)], [Category(1), Category(2)], objects), ""
    )
    # A duplicate, another class, a shifted box, background, an ignore region, and three matches.
    boxes = [
        make_square(0, 2),
        make_square(1),
        make_square(2, 30),
        make_square(8),
        make_square(6),
        *map(make_square, (0, 3, 4)),
    ]
    scores = np.array([0.8, 0.7, 0.7, 0.7, 0.7, 0.9, 0.6, 0.6])
    labels = np.array([0, 1, 0, 0, 0, 0, 0, 0])
    detections = BoxArrays(np.zeros(8, int), labels, np.array(boxes, float), np.ones(8), scores)
    result = analyze_errors(ground_truth, detections)
    error_types = ["Duplicate", "Wrong class", "Misplaced box", "Background"]
    assert result.errors == dict.fromkeys(error_types, 1) | {"Missed": 2}
    assert result.confusion == {
        (0, 0): 3,
        (0, 1): 1,
        (UNMATCHED, 0): 3,
        (0, UNMATCHED): 1,
        (1, UNMATCHED): 1,
    }
    assert [
        (row.num_objects, row.num_detections, row.true_positives) for row in result.classes
    ] == [(5, 6, 3), (1, 1, 0)]
    assert [(image.image_id, image.error_count) for image in result.worst] == [(7, 6)]
    assert analyze_errors(ground_truth, detections[scores < 0]).errors == {"Missed": 6}
