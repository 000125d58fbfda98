# VG-LLM: Qwen2.5-VL with a VGGT that sees the same pictures. The settings are those of its training script.
tokenizer: Qwen/Qwen2.5-VL-3B-Instruct
format:
  name: transformers
  second_encoder: {style: vg_llm}
epochs: 1
packing: {max_tokens: 9216}
videos: {fps: 0.5, frames: [4, 8]}
outputs: {omit: [depth, mask, points]}
sources:
  - {kind: conversations, path: data/train/spar_234k.json, media_root: data/media}
  # Its videos are folders of frames, one for each second.
  - {kind: conversations, path: data/train/llava_hound_64k.json, media_root: data/media, frame_rate: 1}
