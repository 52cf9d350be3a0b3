"""Moves and checksums byte ranges, and changes folders safely. Knows nothing of the formats."""
