"""The drift study: marked words, followed through every state of a model."""
