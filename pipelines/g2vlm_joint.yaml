# G2VLM's joint stage: questions about scenes, and image conversations, both in every batch.
# As it stands it reads what `make demo` writes. Relative paths start at this folder.
format: g2vlm
tokenizer: bytes  # To train, name your checkpoint's, such as Qwen/Qwen2-VL-2B-Instruct.
packing: {max_tokens: 36864, max_sample_tokens: 16384, attention: flex}
views: {size: 518}
images: {size: {width: 768, height: 768}}  # Rounded to 756, which is 729 tokens a picture.
videos: {fps: null, frames: [8, 12], sampling: random}
colour: {brightness: 0.5, contrast: 0.5, saturation: 0.5, hue: 0.1}
sources:
  # Each path is a JSON, JSONL or Parquet file, or a folder of them. Set media_root if the images lie elsewhere.
  - {name: recon_then_und, kind: scene_qa, path: ../dali-mm-demo/questions.jsonl, weight: 1, mandatory: true}
  - {name: vlm_sft, kind: conversations, path: ../dali-mm-demo/conversations.json, weight: 1, mandatory: true}
