"""Rounds sizes to powers of two, so that few of them need a program or a table entry."""


def next_power_of_2(size: int) -> int:
    """The smallest power of two that is at least `size`, and at least 1."""
    return 1 << (max(size, 1) - 1).bit_length()


def previous_power_of_2(size: int) -> int:
    """The largest power of two that is at most `size`, or else 1."""
    return 1 << (max(size, 1).bit_length() - 1)
