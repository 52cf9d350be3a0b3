"""The commands that describe a checkpoint: `ls` and `show`."""
