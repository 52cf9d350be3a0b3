"""The commands that treat a folder as a training run, and `cp`, which can add a step to one."""
