"""Object stores and other remote file systems, through fsspec.

An uploaded object appears whole or not at all, and is durable at once. But there is no rename, no
hard link and no lock, and replacing an object makes it unreadable for those who have it open.
"""
