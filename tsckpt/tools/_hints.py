"""The ways out that the tools offer in errors and notes. The commands reword them with flags."""

REPLACE = "force=True replaces it"
USE_AS_PREFIX = "to use it as a prefix, pass format='v2'"
EXCLUDE_OR_CAST = "use exclude, or for floats, cast='float32'"
AVERAGE_INTO_V2 = "average into V2, and convert that"
DROP_THE_GRAPH = "plain_names=True leaves the graph out"
USE_PLAIN_NAMES = "plain_names=True would give the tensors their variables' names"
STRIP_INSTEAD = "strip_optimizer=True would keep the weights"
