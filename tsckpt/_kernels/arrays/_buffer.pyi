"""This module has no Python interface. Other kernels cimport it."""
