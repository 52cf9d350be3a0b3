"""The local file system, including network mounts."""
