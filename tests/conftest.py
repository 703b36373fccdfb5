import pytest


def pytest_addoption(parser):
    parser.addoption("--skip-only-gpu", action="store_true", help="fail any skipped test that is not marked gpu")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--skip-only-gpu") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"only GPU tests may be skipped here: {report.longrepr}"
    return report
