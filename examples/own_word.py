"""Where do the senses of a word of your own come apart, and does the model use that?

A file with the same columns works too, here and in `lenstap drift` and `lenstap causal`.
"""

import lenstap as lt

# Model-labelled. A causal model reads only to the left, so the clue comes before the word.
SENSES = {
    "animal": [
        "Out of the dark cave flew a bat",
        "Hanging upside down in the attic was a bat",
        "The moth was eaten in flight by a bat",
        "With its leathery wings folded slept the bat",
        "The vet found rabies in a wild bat",
        "At dusk we heard the squeak of a bat",
    ],
    "club": [
        "The hitter stepped to the plate and swung the bat",
        "For cricket you need a ball and a bat",
        "The fastball cracked his wooden bat",
        "After the home run she dropped the bat",
        "The coach showed us how to grip the bat",
        "He bought a glove and an aluminium bat",
    ],
}
contexts = [lt.WordInContext(t, "bat", sense) for sense, texts in SENSES.items() for t in texts]

model = lt.load_model("EleutherAI/pythia-70m")
drift = lt.drift(model, contexts)
print(drift.separation.query("metric == 'cosine'")[["state", "separation", "p"]])

# So few contexts can show only a very large effect; write a few dozen for each sense.
# The texts end at the word, so the readout needs tokens that each sense makes likely.
contrast = {"animal": [" flying", " species"], "club": [" ball", " hit"]}
causal = lt.causal(model, contexts, contrast=contrast)
print(causal.verdicts[["state", "verdict"]])
print("Report:", lt.save([drift, causal], "out/bat"))
