"""TensorFlow's V2 format."""
