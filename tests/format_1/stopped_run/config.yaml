format_version: 1
seed: 0
data:
  path: synthetic:300
  labels:
  points:
  validation_share: 0.1
  mirror:
  two_conventions: false
  backgrounds: backgrounds
crop:
  width: 32
  height: 32
  region: box
  margin: 0.6
  boxes: labels
augment:
  rotation: 10.0
  shift: 0.0
  scale: 0.0
  shear: 0.0
  stretch: 0.0
  bend: 0.0
  rough_box: 0.3
  rough_rotation: 0.0
  flip: true
  brightness: 0.0
  contrast: 0.0
  gamma: 0.0
  shading: 0.0
  blur: 0.0
  occlusion: 0.0
  clutter: 0.0
  layers: []
model:
  backbone:
    type: mobile
    channels:
    - 8
    - 16
    blocks:
    - 0
    - 1
    separable: false
  head:
    type: spatial
    stride: 4
  start_from:
train:
  epochs: 4
  repeats: 8
  min_steps: 1
  batch_size: 16
  loss: distance
  optimizer: muon
  learning_rate: 0.01
  weight_decay: 0.0
  schedule: linear
  warmup: 0.03
  averaging: 0.1
  teacher:
  patience:
  precision: float32
  profile: false
predict:
  passes: 2
  zooms:
  - 1.0
  blend: 0.0
  mirror: true
