"""Our adapters work in the installed Megatron-Bridge, and under miles' calls. `make test-hosts` runs the real hosts."""

import pytest

from tests.support.ranks import HAS_BRIDGE, MEGATRON, Ranks, check_id, checks_in

pytestmark = pytest.mark.skipif(not HAS_BRIDGE, reason="needs Megatron-Bridge")
MILES_CHECKS = [*checks_in("tests.integrations.miles_checks"), *checks_in("tests.integrations.miles_later_checks")]
two_ranks = Ranks(2, prepare=MEGATRON)


@pytest.mark.parametrize("check", checks_in("tests.integrations.bridge_checks"), ids=check_id)
def test_megatron_bridge(check, tmp_path):
    two_ranks.run(check, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("check", MILES_CHECKS, ids=check_id)
def test_miles_replayed(check, tmp_path, monkeypatch):
    monkeypatch.setenv("LORA_BRIDGE_MILES_CHECKOUT", "")
    two_ranks.run(check, tmp_path)
