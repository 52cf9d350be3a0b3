"""Checksums, and the encoders and decoders of TensorFlow's V1 and V2 formats."""
