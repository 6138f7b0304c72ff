# All 58 points, from whole IMM images.
#   python train.py --config configs/imm_face.yaml --data IMM_DIRECTORY
# Training time on two Zen 5 cores: about 12 min.
format_version: 1
data:
  terms: Education and research only, with a reference to the IMM Face Database (DTU, 2004).
crop: {width: 240, height: 180}
augment:
  rotation: 15
  shift: 0.08
  scale: 0.18
  shear: 8
  flip: true
  brightness: 0.1
  contrast: 0.25
  gamma: 0.4
  occlusion: 0.3
model:
  backbone:
    type: cnn
    channels: [32, 64, 128, 64, 32]
    kernels: [7, 7, 5, 5, 3]
    pool_sizes: [2, 2, 2, 2, 1]
  head: {type: dense, units: [512, 216]}
train: {epochs: 260, batch_size: 8, loss: l1, learning_rate: 0.0007, weight_decay: 0.1}
