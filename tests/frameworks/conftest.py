"""These tests import their frameworks plainly, so that a missing one fails and does not skip."""

import os

import jax

# Accelerate imports DeepSpeed, which would else print a warning among the output of a job.
os.environ.setdefault("DS_ACCELERATOR", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
