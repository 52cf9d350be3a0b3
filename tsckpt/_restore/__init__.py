"""Loads a checkpoint as a state: as it was saved, shaped like a template, or into a template."""
