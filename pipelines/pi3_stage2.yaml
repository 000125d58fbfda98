# Pi3's second stage, `train=train_pi3_highres`. As it stands it reads what `make demo` writes.
format: {name: views, style: pi3}
packing: {max_images: 24}
views: {area: [100000, 255000], aspect: [0.5, 2.0], count: [2, 24], framing: pi3}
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
sources:  # The datasets and weights of Pi3's example. It turns its normal loss on by the `dataset`.
  - name: scannet
    kind: scenes
    path: ../dali-mm-demo/scenes
    dataset: ScanNet
    weight: 20
    views: {sampler: mixed, reach: 30}
    holdout: 1  # The number of scenes that are kept for validation.
  - name: tartanair
    kind: scenes
    path: ../dali-mm-demo/scenes
    dataset: TarTanAir
    weight: 8
    views: {sampler: window, reach: 3}
    holdout: 1
  - name: co3d
    kind: scenes
    path: ../dali-mm-demo/scenes
    dataset: CO3Dv2
    weight: 10
    views: {sampler: global}
    holdout: 1
