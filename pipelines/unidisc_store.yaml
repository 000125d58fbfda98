# UniDisc on a store of tokenised captions and image codes. As it stands it reads what `make demo` writes.
# dali_mm.compat.unidisc replaces `tokenizer`, `img_token_shift` and `packing` with UniDisc's own settings.
tokenizer: bytes
format:
  name: tokens
  img_token_shift: 260  # The size of the text vocabulary.
packing: {max_tokens: 320, rows: 8}  # The demo's store has 64 text ids and 256 codes in a row.
sources:
  - {name: store, kind: tokens, path: ../dali-mm-demo/store, holdout: 0.1}
