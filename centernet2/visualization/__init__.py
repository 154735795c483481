"""Visualization of detections, datasets and evaluation results."""

from centernet2.visualization.draw import draw_detections

__all__ = ["draw_detections"]
