"""One prompt, through every state."""
