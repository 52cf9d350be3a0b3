"""Text for people to read."""


def printable(text: str) -> str:
    """Control characters, and bytes that were not UTF-8, become escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
