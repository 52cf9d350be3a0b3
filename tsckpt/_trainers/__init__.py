"""What `tsckpt.lightning` and `tsckpt.transformers` need to write their frameworks' own files."""
