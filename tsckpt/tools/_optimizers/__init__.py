"""Recognises optimizer and scheduler state, so that the commands can tell it from the weights."""
