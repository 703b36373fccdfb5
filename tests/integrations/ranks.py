"""`python -m tests.integrations.ranks FOLDER GROUP[:CHECK]...`, once per rank: runs the checks of GROUP_checks.py."""

import json
import os
import sys
from importlib import import_module
from pathlib import Path


def main(folder, *groups):
    results = {}
    for group, _, only in (group.partition(":") for group in groups):
        # Megatron may be imported only once the runtime is on.
        for name, check in import_module(f"tests.integrations.{group}_checks").CHECKS.items():
            if name.startswith(only):
                print(f"--- {name}")
                results[name] = check(folder)
                Path(folder, f"{os.environ['RANK']}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    # Imported here, since Megatron's checkpoint writer starts a process that imports this module again.
    from lora_bridge.planning.engine_choice import join_processes

    with join_processes("megatron"):
        main(*sys.argv[1:])
