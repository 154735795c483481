"""Faster drop-in replacements for Detectron2's and PyTorch's modules."""
