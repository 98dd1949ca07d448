"""What lenstap can do on a model, found by trying."""
