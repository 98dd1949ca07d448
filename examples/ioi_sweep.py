"""Which layers, positions and heads carry the name in indirect object identification?"""

import lenstap as lt

TEMPLATE = "When{} and{} went to the shop,{} gave the bag to"
NAMES = [(" Mary", " John"), (" Tom", " James"), (" Dan", " Sam"), (" Amy", " Martin")]
clean = [TEMPLATE.format(receiver, giver, giver) for receiver, giver in NAMES]
corrupt = [TEMPLATE.format(receiver, giver, receiver) for receiver, giver in NAMES]

model = lt.load_model("openai-community/gpt2")
stream = lt.sweep(model, clean, corrupt, answers=NAMES, site="resid_pre", bos=True, details=True)
print(stream.patching.pivot(index="layer", columns="position", values="recovery").round(2))

heads = lt.sweep(model, clean, corrupt, answers=NAMES, site="head", layers=[8, 9], bos=True)
print(heads.nlargest(3, "recovery")[["layer", "head", "recovery"]])
print("Report:", lt.save(stream, "out/ioi"))
