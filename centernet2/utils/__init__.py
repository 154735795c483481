"""Logging, distributed helpers and resumable progress."""
