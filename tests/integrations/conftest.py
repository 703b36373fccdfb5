from tests.engines.megatron.layouts import HAS_BRIDGE

collect_ignore = [] if HAS_BRIDGE else ["test_hosts.py"]
