# A mix of datasets, each with its own sampling. As it stands it reads what `make demo` writes.
# The batches are MapAnything's. Any other style of `format: views` takes the same sources.
format: {name: views, style: mapanything, scene_flags: true}
packing: {max_images: 48}
views:  # What all sources share, and the defaults that a source can replace.
  count: [2, 8]
  sizes: [{width: 518, height: 392}, {width: 518, height: 336}, {width: 518, height: 294}, {width: 518, height: 252}]  # Evaluation uses the first.
  framing: centre
colour: {brightness: 0.3, contrast: 0.4, saturation: 0.2, probability: 0.75, blur: 0.05}
sources:
  - name: photos  # Frames without an order, chosen by their overlap.
    kind: scenes
    path: ../dali-mm-demo/scenes
    scenes: [room00, room01]
    weight: 2
    views: {sampler: covisibility, min_covisibility: 0.25, replacement: false}
    # For your own data, `dali-mm covisibility RECIPE` fills this folder. WAI scenes need none.
    covisibility_folder: ../dali-mm-demo/covisibility
  - name: videos  # Long videos are drawn more often, and short ones never.
    kind: scenes
    path: ../dali-mm-demo/scenes
    weight: 2
    scene_weights: frames
    min_frames: 16
    views: {sampler: sequence, stride: [1, 3], even_stride: 0.5}
    colour: {jpeg: 0.3}
    eval_frames: ../dali-mm-demo/eval_frames.txt  # Its tuples are in room02, which training leaves out.
  - name: renders
    kind: scenes
    path: ../dali-mm-demo/scenes
    scenes: [room00, room01]
    synthetic: true
    views: {sampler: ranked, replacement: false, framing: pi3}
    colour: null
