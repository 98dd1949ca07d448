"""Does the separation between a word's senses drive the logits?"""
