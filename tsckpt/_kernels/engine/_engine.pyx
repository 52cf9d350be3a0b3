"""The engine's parts, compiled as one module, since each module carries its own Cython runtime."""

include "plan.pxi"
include "job.pxi"
include "reads.pxi"
include "writes.pxi"
