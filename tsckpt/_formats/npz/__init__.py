"""NumPy's .npz format."""
