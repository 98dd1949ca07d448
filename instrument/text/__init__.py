"""Text to tokens and back, words in text, and batches."""
