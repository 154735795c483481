"""Run a command and write its largest process's peak memory, in MiB, to a file.

A child's peak starts at its parent's size, so the launcher must be a minimal process.
"""

import resource
import subprocess
import sys
from pathlib import Path

status = subprocess.call(sys.argv[2:])
unit = 2**20 if sys.platform == "darwin" else 2**10
Path(sys.argv[1]).write_text(str(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / unit))
sys.exit(status)
