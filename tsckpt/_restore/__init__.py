"""Loads a checkpoint as a state: as it was saved, like a template, or into the caller's own."""
