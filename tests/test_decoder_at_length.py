"""All of test_decoder.py again: for longer, and on the CPU kernels as well as on MLX."""

import pytest

from fakes import BACKENDS
from test_decoder import *  # noqa: F403

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def effort():
    return 5
