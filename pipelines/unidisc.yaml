# UniDisc on raw captioned pictures, which its VQ model encodes during training. unidisc_store.yaml reads stored
# codes; UniDisc cannot take both in one batch. As it stands this reads what `make demo` writes.
# dali_mm.compat.unidisc replaces `tokenizer`, `img_token_shift` and `packing` with UniDisc's own settings.
tokenizer: bytes
format:
  name: tokens
  img_token_shift: 260  # The size of the text vocabulary.
  text_length: 128  # UniDisc's model.txt_length.
  image: {size: 256, crop: random, flip: 0.5}  # The size is its data.resolution.
  image_length: 256  # Its model.img_length: slots of -1 for the codes of a picture.
packing: {max_tokens: 384, rows: 8}
sources:
  - {name: raw, kind: tokens, path: ../dali-mm-demo/captions.jsonl, holdout: 0.1}
