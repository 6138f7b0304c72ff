# IMM's 58 points, by the bundled mobile model on the bundled detector's boxes.
#   python train.py --config configs/imm_best.yaml --data IMM_DIRECTORY
# Training time on two Zen 5 cores: about 43 s.
format_version: 1
data:
  terms: Education and research only, with a reference to the IMM Face Database (DTU, 2004).
crop: {width: 128, height: 128, region: box, margin: 0.12, boxes: detector}
augment:
  rotation: 12
  shift: 0.06
  scale: 0.12
  shear: 4
  stretch: 0.12
  bend: 0.05
  flip: true
  brightness: 0.1
  contrast: 0.25
  gamma: 0.5
  shading: 0.4
model: {start_from: mobile}
train:
  epochs: 8
  repeats: 6
  batch_size: 16
  loss: mse
  learning_rate: 0.001
  averaging: 0.1
predict: {mirror: true}
