"""What is stored, in which form, and how it is read back."""
