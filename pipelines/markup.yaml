# A video model that reads inline markup. As it stands it reads what `make demo` writes.
tokenizer: bytes  # To train, name your model's.
format:
  name: padded
  size: 336  # Or `processor`: the folder or name of your image processor.
  image_tokens: 576
  spatial_pooling: 2
  max_frames: 16
  max_units: 8
  frame_pattern: "<TIMESTAMP><frame>\n"
packing: {max_tokens: 8192, rows: 4, max_pixels: 4000000}
sources:
  - {name: rows, kind: markup, path: ../dali-mm-demo/markup.jsonl, frame_choice: 1fps}
