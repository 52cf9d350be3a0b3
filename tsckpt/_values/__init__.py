"""What users hand over: nests of containers, and the values at their leaves."""
