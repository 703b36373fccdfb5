"""Two nodes on this machine. Each has a network namespace, a disk and processes of its own, and one link joins them.

Nothing is added to the machine's own network: the link's ends are made inside the namespaces, which have no names and
vanish with their last process.
"""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.ranks import ROOT

LINK = "link0"
ADDRESSES = ("192.0.2.1", "192.0.2.2")  # reserved for examples


class Node:
    """`disk` holds this node's files. Its processes see that folder at `mount_point`, as the other's see theirs."""

    def __init__(self, rank, disk, mount_point, stack):
        self.rank = rank
        self.disk = disk
        self.mount_point = mount_point
        self._stack = stack
        self._log = disk.with_suffix(".log")
        # It holds the namespace, and ends when its input closes, even if pytest is killed.
        holder = ["unshare", "--net", "sh", "-c", "echo && exec cat"]
        self._holder = stack.enter_context(subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert self._holder.stdout.readline(), "Making a network namespace needs root."
        self.pid = self._holder.pid
        self._enter = ["nsenter", f"--net=/proc/{self.pid}/ns/net"]

    def ip(self, *arguments):
        subprocess.run([*self._enter, "ip", *map(str, arguments)], check=True)

    def start(self, *program):
        """Starts torchrun as docs/cluster.md does, with one worker."""
        isolated = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        on_own_disk = ["sh", "-c", 'mount --bind "$1" "$2" && cd "$2" && shift 2 && exec "$@"', "sh"]
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
        torchrun += [f"--node-rank={self.rank}", f"--master-addr={ADDRESSES[0]}", "--master-port=29500"]
        folders = {name: str(self.mount_point / name) for name in ("LORA_BRIDGE_CACHE", "HF_HOME")}
        variables = {"GLOO_SOCKET_IFNAME": LINK, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        environment = os.environ | folders | variables | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": str(ROOT)}
        command = [*self._enter, *isolated, *on_own_disk, self.disk, self.mount_point, *torchrun, *program]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT)
        self._stack.enter_context(self.process)
        self._stack.callback(self.process.kill)  # Its children follow.

    def crash(self):
        """Kills each process of this node, so that none takes another step while its parent dies."""
        for child in reversed(psutil.Process(self.process.pid).children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                child.kill()
        self.wait()

    def wait(self):
        """Returns torchrun's exit status, and all that the node printed."""
        try:
            return self.process.wait(timeout=900), self._log.read_text()
        finally:
            print(f"----- node {self.rank} -----\n{self._log.read_text()}")


@contextmanager
def two_nodes(folder: Path):
    with ExitStack() as stack:
        for name in ("node0", "node1", "disk"):
            (folder / name).mkdir()
        first, second = nodes = [Node(rank, folder / f"node{rank}", folder / "disk", stack) for rank in (0, 1)]
        first.ip("link", "add", LINK, "type", "veth", "peer", "name", LINK, "netns", second.pid)
        for node, address in zip(nodes, ADDRESSES, strict=True):
            node.ip("address", "add", f"{address}/24", "dev", LINK)
            node.ip("link", "set", "lo", "up")
            node.ip("link", "set", LINK, "up")
        yield nodes
