# nanoVLM's stock training run. As it stands it reads what `make demo` writes.
tokenizer: bytes  # To train, name the language model's, such as HuggingFaceTB/SmolLM2-360M-Instruct.
format: {name: nanovlm, tile: 512, max_side: 2048, tokens_per_tile: 64}
packing: {max_tokens: 4096, rows: 2, max_images: 18, max_sample_images: 4}
sources:
  # Also Parquet with the images inside, here or at a URL such as hf://datasets/OWNER/NAME/data/train-*.parquet.
  # To validate, add nanoVLM's val_size as `holdout: 50000`.
  - {name: vqa, kind: conversations, path: ../dali-mm-demo/rated.jsonl, min_ratings: {relevance: 1}}
