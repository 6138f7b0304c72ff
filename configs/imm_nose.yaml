# The nose tip, from whole IMM images.
#   python train.py --config configs/imm_nose.yaml --data IMM_DIRECTORY
# Training time on two Zen 5 cores: about 68 s.
format_version: 1
data:
  terms: Education and research only, with a reference to the IMM Face Database (DTU, 2004).
  points: [52]
crop: {width: 80, height: 60}
augment: {rotation: 10, shift: 0.1, scale: 0.1, flip: true, brightness: 0.1, contrast: 0.2, gamma: 0.3}
model:
  backbone: {type: cnn, channels: [12, 16, 32], kernels: 3, pool_sizes: 2}
  head: {type: dense, units: [120]}
train: {epochs: 200, batch_size: 8, loss: mse, learning_rate: 0.001}
