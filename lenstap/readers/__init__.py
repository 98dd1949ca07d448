"""The one input layer: tables, contexts and corpora. Nothing here imports torch or pandas."""
