"""Process-wide settings that shorten the tests without changing a result."""

import functools
import gc

import yaml


def apply_speedups():
    """Call this after the large imports, in the test process and in the fork server."""
    # The libraries' objects are permanent, and tracing an export allocates millions more.
    gc.freeze()
    gc.set_threshold(50_000)
    # Each training run dumps its config several times, and libyaml writes the same text faster.
    yaml.safe_dump = functools.partial(yaml.dump, Dumper=yaml.CSafeDumper)
