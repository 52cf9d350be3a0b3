"""The names that Orbax gives its files and folders."""

STEP_METADATA = "_CHECKPOINT_METADATA"
TREE_METADATA = "_METADATA"
TREE_FILES = {TREE_METADATA, "_sharding", "manifest.ocdbt"}  # any one shows a tree's folder
DEFAULT_ITEM = "default"  # the subfolder of a step that was given one tree
