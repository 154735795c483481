"""Tensor operations, independent of configs, files and `Instances`."""
