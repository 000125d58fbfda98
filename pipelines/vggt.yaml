# Training VGGT. As it stands it reads what `make demo` writes.
format:
  name: views
  style: vggt
  normalise: true  # For batches on a GPU, which the trainer's own normalisation does not take.
packing: {max_images: 48}
views: {size: 518, count: [2, 24], aspect: [0.33, 1.0], framing: vggt, turn_portraits: true, sampler: nearby}
colour: {brightness: 0.5, contrast: 0.5, saturation: 0.5, hue: 0.1, blur: 0.05}
sources:
  - {name: scenes, kind: scenes, path: ../dali-mm-demo/scenes}
