import pytest

from relay.store.captures import CaptureReader


@pytest.fixture
def read(monkeypatch):
    """The positions of the captures that have been read from the store."""
    positions, page = [], CaptureReader.page

    def noting(*arguments):
        captures = page(*arguments)
        positions.extend(capture.position for capture in captures)
        return captures

    monkeypatch.setattr(CaptureReader, "page", noting)
    return positions
