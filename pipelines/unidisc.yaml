# UniDisc: a token store mixed with raw pictures, packed. As it stands it reads what `make demo` writes.
tokenizer: bytes  # Or your own; or leave this, and give bos_id, eos_id and pad_id below.
format:
  name: tokens
  img_token_shift: 260  # The size of the text vocabulary.
  pack: true
  image: {size: 256, crop: random, flip: 0.5}
  image_length: 256  # Slots of -1, for the codes that training makes of a raw picture.
packing: {max_tokens: 1024, rows: 8}
sources:
  - {name: store, kind: tokens, path: ../dali-mm-demo/store, weight: 3}
  - {name: raw, kind: tokens, path: ../dali-mm-demo/captions.jsonl, weight: 1}
