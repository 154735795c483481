"""Inference with a trained model: `Detector`, with batching, tiling and test-time augmentation."""

from centernet2.inference.detector import Detector

__all__ = ["Detector"]
