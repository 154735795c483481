"""Annotation file schemas, shared by `data` and `evaluation`. They do not import PyTorch."""
