"""Does what separates a word's senses, or a concept's labels, drive the logits?"""
