# Training Pi3, whose loss normalises the points itself. As it stands it reads what `make demo` writes.
# Its views have one width. pi3_stage1.yaml to pi3_stage3.yaml follow Pi3's own three stages.
format: {name: views, style: pi3}
packing: {max_images: 48}
views: {size: 518, count: [2, 24], aspect: [0.5, 1.0], framing: pi3}
colour: {brightness: 0.3, contrast: 0.4, saturation: 0.2, hue: 0.1, gamma: [0.7, 1.3], blur: 0.2}
sources:
  # Pi3 turns its normal loss on by the name of the dataset.
  - {name: scenes, kind: scenes, path: ../dali-mm-demo/scenes, dataset: ScanNet}
