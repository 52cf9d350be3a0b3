"""TensorFlow's V1 and V2 formats, and what they share: file names, the table and the commit."""
