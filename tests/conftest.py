"""Options, markers and clean-up that every test shares."""

import pytest

from tests.support.ranks import stop_ranks, stop_servers

# These install other projects' releases, so they run only when named, as `make test-hosts` does.
collect_ignore = ["external"]


def pytest_addoption(parser):
    parser.addoption("--skip-only-gpu", action="store_true", help="fail any skipped test that is not marked gpu")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out of `make test`, and run by `make test-slow`")


def pytest_unconfigure():
    stop_servers()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--skip-only-gpu") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"only GPU tests may be skipped here: {report.longrepr}"
    return report


@pytest.fixture(scope="module", autouse=True)
def ranks_serve_one_module():
    """Ends the ranks after each test module, so that what one module does to them cannot reach the next."""
    yield
    stop_ranks()
