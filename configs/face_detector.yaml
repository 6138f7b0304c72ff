# The bundled detector. With --data, it trains on your own boxes instead.
#   python train.py --config configs/face_detector.yaml
# Training time on two Zen 5 cores: about 55 min.
format_version: 1
data:
  terms: Non-commercial use only, by the terms of 300-W, WFLW and WIDER FACE.
  validation_share: 0.05
  sources:
    - {name: wider, path: data/WIDER, boxes: forehead}
    - {name: 300w, path: data/300W, weight: 0.2}
crop: {width: 128, height: 128, region: box, margin: 0.35}
augment:
  rotation: 15
  shear: 4
  stretch: 0.15
  rough_box: 0.25
  rough_rotation: 180
  flip: true
  brightness: 0.05
  contrast: 0.2
  gamma: 0.7
  shading: 0.3
  noise: 0.05
  blur: 0.08
  mask: 0.06
  occlusion: 0.04
  clutter: 0.1
model:
  backbone: {type: mobile, channels: [16, 48, 96], blocks: [0, 1, 2]}
  head: {type: detector}
train:
  epochs: 20
  repeats: 15
  batch_size: 64
  optimizer: muon
  learning_rate: 0.004
  weight_decay: 0.08
  averaging: 0.05
predict: {passes: 2}
