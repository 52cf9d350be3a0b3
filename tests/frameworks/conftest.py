"""These tests import their frameworks plainly, so that a missing one fails and does not skip."""

import jax

jax.config.update("jax_num_cpu_devices", 8)
