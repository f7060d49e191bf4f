import pytest

from tomatodet.data.synthetic import render_scene


@pytest.fixture(scope="session")
def scene():
    return render_scene(1, 320, 240).image
