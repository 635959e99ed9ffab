import pytest

from soak import soak


@pytest.mark.parametrize(("kind", "calls"), [("shm", 6000), ("tiny", 500)])
@pytest.mark.slow
def test_a_short_soak(on, kind, calls):
    assert min(on(kind, 4, soak, calls, 1)) > calls / 2
