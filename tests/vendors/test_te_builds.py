"""The `te` backend and the ROCm fallback work on Transformer Engine's real Python."""

import pytest

from tests.support.ranks import MEGATRON, Ranks, check_id, checks_in
from tests.vendors.te_builds import RELEASE_CHECKS, te_release


@pytest.fixture(scope="module")
def release_to_edit():
    with te_release("2.14.1") as process:
        yield process


@pytest.mark.parametrize("check", RELEASE_CHECKS, ids=check_id)
def test_on_the_installed_build(check):
    Ranks(prepare=MEGATRON, join=False, fresh=True).run(check)


@pytest.mark.parametrize("check", checks_in("tests.vendors.edited_build_checks"), ids=check_id)
def test_on_an_edited_build(release_to_edit, check):
    release_to_edit.run(check)
