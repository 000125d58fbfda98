# Spatial-MLLM: Qwen2.5-VL with a VGGT that sees the same frames. The settings are those of its training script.
tokenizer: Qwen/Qwen2.5-VL-3B-Instruct
format:
  name: transformers
  second_encoder: {style: spatial_mllm}
epochs: 1
packing: {max_tokens: 8192}
images: {min_pixels: 293216, max_pixels: 324576}
videos: {frames: 16, min_pixels: 293216, max_pixels: 324576}
views: {count: 16}
outputs: {omit: [depth, mask, points]}
sources:
  - kind: conversations
    path: data/ScanQA_v1.0_train.json
    scenes_from: data/scannet/scans
    scene_as: video
    frame_rate: 4
    ignore_keys: [object_ids, object_names]
