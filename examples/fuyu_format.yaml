# A recipe for the format in fuyu_format.py, on the data that `make demo` writes.
format: {name: fuyu, max_side: 240}
tokenizer: bytes
packing: {max_tokens: 1024, rows: 2}
sources:
  - {kind: conversations, path: ../dali-mm-demo/conversations.json}
