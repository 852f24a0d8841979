"""What is stored beside the checkpoints, and how the originals are read back."""
