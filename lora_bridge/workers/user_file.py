"""Stands for a user's file: importing this module imports the file that an environment variable names.

Under its own name, a file called math.py would take the place of that module. Under this one, the processes of a
`spawn` pool that it starts can import it too.
"""

import importlib.util
import os
import sys

if (_path := os.environ.get("LORA_BRIDGE_USER_FILE")) is not None:
    _spec = importlib.util.spec_from_file_location(__name__, _path)
    assert _spec is not None
    assert _spec.loader is not None
    sys.modules[__name__] = _module = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(_module)
