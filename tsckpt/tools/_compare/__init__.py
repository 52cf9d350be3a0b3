"""The `diff` command: it pairs up the values of two checkpoints, and then compares each pair."""
