"""Fixed choice against generated labels."""
