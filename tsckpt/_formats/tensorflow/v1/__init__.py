"""TensorFlow's V1 format."""
