"""Compresses, restores, lists and verifies Hugging Face checkpoints.

Each command is in the module of its name. All of them build on:

io/                the files: a source folder, the Hub, safetensors shards, GGUF files
dialects/          what the tensors mean: each quantizer's tensor names and config
reader.py          a checkpoint as the weights of its dense model, from the two above
pipeline.py        a diffusers pipeline, as one job for each of its models
model_card.py      the output's README
runner/            the writer, with its threads, ranks and journal
stored_weight.py   a weight with the names of its tensors in the files
"""
