"""The sorted table of keys and values that a V1 file and a V2 index both are."""
