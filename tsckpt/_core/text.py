"""Text for people to read."""

_MAX_LISTED = 10


def printable(text: str) -> str:
    """Control characters, and bytes that were not UTF-8, become escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def listing(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_LISTED:,} more" if len(names) > _MAX_LISTED else ""
    return ", ".join(map(repr, names[:_MAX_LISTED])) + more


def is_unicode(text: str) -> bool:
    """Whether UTF-8 can hold it, as it cannot half of a surrogate pair."""
    return text.isascii() or text.encode(errors="replace").decode() == text
