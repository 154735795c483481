"""Generators of synthetic datasets, for the demo, the tests and the studies."""
