"""NumPy's .npz."""
