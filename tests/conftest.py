import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def real_data():
    """The directory that holds laboro/, tomatod/ and formats/."""
    if not os.environ.get("TOMATODET_DATA"):
        pytest.skip("TOMATODET_DATA is not set")
    return Path(os.environ["TOMATODET_DATA"]).resolve()
