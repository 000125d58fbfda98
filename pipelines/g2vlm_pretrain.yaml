# G2VLM's pre-training stage: reconstruction alone.
# As it stands it reads what `make demo` writes. Relative paths start at this folder.
format: g2vlm
tokenizer: bytes  # To train, name your checkpoint's, such as Qwen/Qwen2-VL-2B-Instruct.
packing: {max_tokens: 36864, attention: flex}
views: {size: 518, count: [2, 24], aspect: [0.5, 1.2], framing: pi3, sampler: mixed}
colour: {brightness: 0.5, contrast: 0.5, saturation: 0.5, hue: 0.1}
sources:
  # One scene, a folder of scenes, or G2VLM's JSONL rows.
  - {name: recon, kind: scenes, path: ../dali-mm-demo/scenes, layout: auto, mandatory: true}
