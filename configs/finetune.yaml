# Your own points, starting from the bundled mobile model.
#   python train.py --config configs/finetune.yaml --data YOUR_LABELS
# Training time on two Zen 5 cores: under 3 min on IMM.
format_version: 1
data: {validation_share: 0.15}
crop: {width: 128, height: 128, region: box, margin: 0.15, boxes: detector}
augment:
  rotation: 15
  shift: 0.05
  scale: 0.1
  shear: 4
  stretch: 0.12
  bend: 0.05
  flip: auto
  brightness: 0.1
  contrast: 0.25
  gamma: 0.5
  shading: 0.4
  blur: 0.1
  clutter: 0.15
model: {start_from: mobile}
train:
  epochs: 15
  min_steps: 100
  batch_size: 16
  loss: distance
  learning_rate: 0.001
  averaging: 0.1
predict: {mirror: true}
