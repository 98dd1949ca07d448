"""Fixed choice against generated labels. Nothing else in lenstap depends on this."""
