"""Loads the scripts in projects/, which are not part of the package."""

import runpy
from pathlib import Path
from types import SimpleNamespace

PROJECTS_DIRECTORY = Path(__file__).parents[2] / "projects"


def load_project_script(relative_path):
    """Return the globals of a script, as attributes, without running its `main`."""
    return SimpleNamespace(**runpy.run_path(str(PROJECTS_DIRECTORY / relative_path)))
