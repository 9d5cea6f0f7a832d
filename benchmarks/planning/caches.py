"""Empty every cache of the packages, so that a plan gains nothing from those before it."""

import sys


def forget() -> None:
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("placements", "planner"):
            for value in list(vars(module).values()):
                if not isinstance(value, type) and hasattr(value, "cache_clear"):
                    value.cache_clear()
