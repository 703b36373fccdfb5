"""The `te` backend and the ROCm fallback work on the real Python of each release of Transformer Engine, on a CPU.

TE_RELEASES chooses the releases: versions such as "2.14.0 2.9.0", or "distinct" for one with each form of the private
grouped-linear call. By default, every minor release is tested.
"""

import os

import pytest

from tests.support.ranks import check_id
from tests.vendors.te_builds import RELEASE_CHECKS, te_release

# The last patch of each minor release. Those in one row have the same private grouped-linear call.
RELEASES = (
    ("2.8.0", "2.9.0"),
    ("2.10.0",),
    ("2.11.0", "2.12.0", "2.13.0", "2.14.1"),
    ("2.15.0", "2.16.1"),
    ("2.17.1",),
    ("2.18.0",),
    ("2.19.0",),
    ("2.20.2",),
    ("2.21.0",),
)


def chosen_releases():
    choice = os.environ.get("TE_RELEASES", "").split()
    if choice == ["distinct"]:
        return [row[0] for row in RELEASES]
    return choice or [version for row in RELEASES for version in row]


@pytest.fixture(scope="module", params=chosen_releases())
def release(request):
    with te_release(request.param) as process:
        yield process


@pytest.mark.parametrize("check", RELEASE_CHECKS, ids=check_id)
def test_on_a_release(release, check):
    release.run(check)
