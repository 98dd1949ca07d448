"""Several processes, one run and one probe. DDP and FSDP2 need nothing more.

torchrun --standalone --nproc-per-node 2 examples/many_ranks.py
"""

import os

import torch
import torch.distributed as dist
from transformers import AutoTokenizer

import lenstap as lt

NAME = "EleutherAI/pythia-70m"
TEXTS = ["The bank was closed.", "We sat on the river bank.", "Lead is heavy.", "Lead the way."]

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
gpus = torch.cuda.device_count()
device = f"cuda:{int(os.environ['LOCAL_RANK']) % gpus}" if gpus else "cpu"
model, tokenizer = lt.load_model(NAME, device=device), AutoTokenizer.from_pretrained(NAME)

anisotropy = lt.Anisotropy()
with lt.watch(model, lt.Capture("out/ranks"), anisotropy) as watch, torch.no_grad():
    for text in TEXTS[rank::ranks]:
        watch.tag(text=text)
        model(**tokenizer(text, return_tensors="pt").to(device))

whole = anisotropy.merged_across_ranks()  # Every rank calls this, so it also waits for them.
if rank == 0:
    print(whole.compute())
    print(lt.load("out/ranks").tokens)
dist.destroy_process_group()
