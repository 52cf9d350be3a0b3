"""How each framework's tensors lie in memory. The handlers are built on these.

No adapter imports its framework: the user's program has.
"""
