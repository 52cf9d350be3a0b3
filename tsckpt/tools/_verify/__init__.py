"""The `verify` command, and the search for damage, which `convert` also uses to salvage."""
