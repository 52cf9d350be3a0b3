"""What the commands share: opening, selecting, renaming, transposing and reading tensors."""
