import contextlib

import pytest

import moejax


@contextlib.contextmanager
def refused(pattern):
    """The block must raise a MoejaxError of one line that matches `pattern`."""
    with pytest.raises(moejax.MoejaxError, match=pattern) as caught:
        yield
    assert "\n" not in str(caught.value)
