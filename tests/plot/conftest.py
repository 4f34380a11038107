"""Fixtures of the plot tests."""

import pytest
from matplotlib.figure import Figure


@pytest.fixture
def ax():
    figure = Figure()
    yield figure.add_subplot()
    figure.draw_without_rendering()
