"""Says where the installer puts Transformer Engine's source, which is where the CPU runtime looks for it."""

import sysconfig
from pathlib import Path

INSTALL_COMMAND = "python -m lora_bridge.rehearsal.install"


def te_source_folder() -> Path:
    """Returns the folder for Transformer Engine's source. It is inside this environment, but not on `sys.path`.

    Without its compiled extension, Transformer Engine raises RuntimeError on import. peft imports it whenever it can
    be found, so an ordinary install would break `import peft`.
    """
    return Path(sysconfig.get_path("purelib")) / "lora-bridge-cpu"
