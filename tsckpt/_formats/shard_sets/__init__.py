"""Shard sets as Hugging Face writes them: files of whole tensors, and a JSON shard index."""
