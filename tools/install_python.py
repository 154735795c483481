"""Install conda-forge's Python on a machine that lacks the version in `.python-version`.

Usage: `python install_python.py VERSION PREFIX`. Rattler verifies each package's SHA-256 checksum.
"""

import asyncio
import sys
from pathlib import Path

from rattler import VirtualPackage, install, solve


async def install_python(version: str, prefix: str) -> None:
    """Create a conda environment with Python `version` (major.minor) in the directory `prefix`."""
    # python-gil excludes the free-threaded build, for which several dependencies have no wheel.
    records = await solve(
        ["conda-forge"], [f"python-gil={version}"], virtual_packages=VirtualPackage.detect()
    )
    # Packages embed the prefix in their files, so it must be absolute.
    await install(records, Path(prefix).resolve(), show_progress=False)


if __name__ == "__main__":
    asyncio.run(install_python(*sys.argv[1:]))
