# Five keypoints on synthetic faces, which need no download and have no terms of use.
#   python train.py --config configs/quickstart.yaml
# Training time on two Zen 5 cores: about 26 s.
format_version: 1
data: {path: "synthetic:2000"}
crop: {width: 48, height: 48}
augment: {rotation: 10, shift: 0.05, scale: 0.1, flip: true, brightness: 0.1, contrast: 0.2}
model:
  backbone: {type: cnn, channels: [16, 32, 64], padding: same, batch_norm: true}
  head: {type: dense, units: [128]}
train: {epochs: 15, batch_size: 32, loss: l1, learning_rate: 0.002}
