import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests never read or fill the user's own compile cache."""
    os.environ["RANVIER_CACHE"] = str(tmp_path_factory.mktemp("cache"))
