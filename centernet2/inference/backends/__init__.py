"""Backends that run a model for `Detector`."""
