"""The release's number. It has a module so that `import planner` need not load `placements`."""

from placements import __version__

__all__ = ["__version__"]
