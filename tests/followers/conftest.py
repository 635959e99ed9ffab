import signal

import pytest


@pytest.fixture(autouse=True)
def deadline():
    """These tests call in pytest's own process, where nothing else would end a wait."""
    before = signal.signal(signal.SIGALRM, lambda *_: pytest.fail("the test took too long"))
    signal.alarm(300)
    yield
    signal.alarm(0)
    signal.signal(signal.SIGALRM, before)
