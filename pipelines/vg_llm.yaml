# VG-LLM, with the settings of its training script. As it stands it reads what `make demo` writes.
tokenizer: bytes  # To train, name your checkpoint, such as Qwen/Qwen2.5-VL-3B-Instruct.
format:
  name: transformers
  family: qwen2_5_vl
  second_encoder: {style: vg_llm}
packing: {max_tokens: 9216}
videos: {fps: 0.5, frames: [4, 8]}
outputs: {omit: [depth, mask, points]}
sources:
  - {name: spar, kind: scene_qa, path: ../dali-mm-demo/questions.jsonl}
  # VG-LLM takes a folder of frames to have one for each second.
  - {name: chat, kind: conversations, path: ../dali-mm-demo/conversations.json, frame_rate: 1}
