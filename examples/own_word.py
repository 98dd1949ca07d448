"""Where do the senses of a word of your own come apart, and does the model use that?

A file with the same columns works too, here and in `lenstap drift` and `lenstap causal`.
"""

import lenstap as lt

# Model-labelled. A causal model reads only to the left, so the clue comes before the word.
CLUES = {
    "animal": "cheese cat trap barn owl nest grain cellar snake hamster rat crumbs",
    "device": "keyboard laptop monitor printer cable screen tablet modem router scanner PC webcam",
}
FRAMES = ("Next to the {} was a mouse", "Behind the {} I found the mouse", "The {} and the mouse")
# Texts that share a clue are not independent, so they share a group.
contexts = [
    lt.WordInContext(frame.format(clue), "mouse", sense, group=clue)
    for sense, clues in CLUES.items()
    for clue in clues.split()
    for frame in FRAMES
]

model = lt.load_model("EleutherAI/pythia-70m")
drift = lt.drift(model, contexts)
print(drift.separation.query("metric == 'cosine'")[["state", "separation", "p"]])

# The texts end at the word, so the readout needs tokens that each sense makes likely.
contrast = {
    "animal": [" hole", " eating", " ran", " hiding", " tail"],
    "device": [" button", " cursor", " pointer", " click", " wheel"],
}
causal = lt.causal(model, contexts, contrast=contrast)
print(causal.verdicts[["state", "verdict", "effect"]])
print("Report:", lt.save([drift, causal], "out/mouse"))
