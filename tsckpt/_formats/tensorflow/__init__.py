"""TensorFlow's V1 and V2, and what they share: file names, the table and the commit."""
