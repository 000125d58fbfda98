format: spatial
tokenizer: bytes
views: {size: 224, count: [2, 6]}
sources:
  - {kind: scenes, path: ../dali-mm-demo/scenes}
  - {kind: scene_qa, path: ../dali-mm-demo/questions.jsonl}
  - {kind: conversations, path: ../dali-mm-demo/conversations.json}
