# Pi3's first stage, `train=train_pi3_lowres`. As it stands it reads what `make demo` writes.
format: {name: views, style: pi3}
packing: {max_images: 64}
views: {size: 224, aspect: 1.0, count: [2, 24], framing: pi3}
colour:
  brightness: 0.3
  contrast: 0.3
  saturation: 0.3
  hue: 0.1
  gamma: [0.7, 1.3]
  probability: 1
  grey: 0
  shared: 0
  jpeg: 0.5
  jpeg_quality: [20, 99]
  blur: 0.5
  blur_sigma: [0.4, 1.1]  # As strong on average as Pi3's blur, which shrinks and enlarges the view.
fillers: repeat
sources:
  - name: scenes
    kind: scenes
    path: ../dali-mm-demo/scenes
    dataset: ScanNet  # Pi3 turns its normal loss on by this name.
    holdout: 1  # The number of scenes that are kept for validation.
