"""Sets of files that each hold whole tensors, as the Hugging Face libraries write them."""
