# Spatial-MLLM, with the settings of its training script. As it stands it reads what `make demo` writes.
tokenizer: bytes  # To train, name your checkpoint, such as Qwen/Qwen2.5-VL-3B-Instruct.
format:
  name: transformers
  family: qwen2_5_vl
  tokens_per_second: 2
  second_encoder: {style: spatial_mllm}
packing: {max_tokens: 8192}
images: {min_pixels: 293216, max_pixels: 324576}
videos: {frames: 16, min_pixels: 293216, max_pixels: 324576}
views: {count: 16}
outputs: {omit: [depth, mask, points]}
sources:
  - kind: conversations
    path: ../dali-mm-demo/scene_questions.json
    scenes_from: ../dali-mm-demo/scenes
    scene_as: video
