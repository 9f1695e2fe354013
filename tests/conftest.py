import os
import signal
import zlib
from collections import defaultdict

import pytest


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests never read or fill the user's own compile cache."""
    os.environ["RANVIER_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A shell starts a background job with Ctrl-C ignored, and its children would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption(
        "--at-most", type=int, metavar="N", help="run a fixed sample of N tests from each file"
    )


def pytest_collection_modifyitems(config, items):
    if most := config.getoption("--at-most"):
        by_file = defaultdict(list)
        for item in sorted(items, key=lambda item: zlib.crc32(item.nodeid.encode())):
            by_file[item.path].append(item)
        left_out = {item for group in by_file.values() for item in group[most:]}
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]
