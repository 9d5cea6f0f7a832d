"""What transformers keeps in float32. Run this module to print planner/model/float32.toml anew."""

import importlib
import json
from pathlib import Path

import transformers

HEADING = """\
# The tensors that transformers keeps in float32 when it loads a model in 16 bits, by model_type.
# Each entry is a regular expression for a part of a name. They are the _keep_in_fp32_modules_strict
# and _keep_in_fp32_modules of transformers {}, which tests/checkpoint/kept_by_transformers.py
# prints.
"""
TABLES = {"always": "_keep_in_fp32_modules_strict", "float16": "_keep_in_fp32_modules"}


def kept():
    found = {table: {} for table in TABLES}
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        if "_keep_in_fp32_modules" not in path.read_text():
            continue
        module = importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}")
        for kind in vars(module).values():
            if getattr(kind, "__module__", "") == module.__name__ and hasattr(kind, "config_class"):
                for table, attribute in TABLES.items():
                    if names := getattr(kind, attribute, None):
                        known = found[table].setdefault(kind.config_class.model_type, [])
                        known += [name for name in names if name not in known]
    return found


if __name__ == "__main__":
    print(HEADING.format(transformers.__version__), end="")
    for table, entries in kept().items():
        print(f"\n[{table}]")
        for model_type, names in sorted(entries.items()):
            print(f"{json.dumps(model_type)} = {json.dumps(names)}")
