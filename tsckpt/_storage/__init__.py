"""Local and remote file systems, and how to replace files on them safely. Knows no format."""
