# Fine-tuning Qwen2.5-VL with transformers. As it stands it reads what `make demo` writes.
tokenizer: bytes  # To train, name your checkpoint, such as Qwen/Qwen2.5-VL-3B-Instruct; its processor's settings follow.
format:
  name: transformers
  family: qwen2_5_vl
  # Videos need the checkpoint's config.json, or `tokens_per_second` here.
  always_image: true  # Every batch has pixel_values, also on one rank.
packing: {max_tokens: 8192}
images: {max_pixels: 1003520}
videos: {fps: 2, frames: [4, 128]}
sources:
  - {name: chat, kind: conversations, path: ../dali-mm-demo/conversations.json}
