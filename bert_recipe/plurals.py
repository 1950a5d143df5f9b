"""Counts as messages show them."""


def counted(number: int, noun: str) -> str:
    """Such as "1 file" and "1,024 files"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
