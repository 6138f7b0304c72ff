# Kaggle's 15 points, most of them missing from most rows.
#   python train.py --config configs/kaggle_cnn.yaml --data KAGGLE_DIRECTORY
# Training time on two Zen 5 cores: about 9 min.
format_version: 1
data:
  terms: The rules of Kaggle's Facial Keypoints Detection competition apply.
crop: {width: 96, height: 96}
augment: {rotation: 10, shift: 0.04, scale: 0.08, flip: true, brightness: 0.1, contrast: 0.2, gamma: 0.2}
model:
  backbone: {type: cnn, channels: [4, 64, 128, 256], kernels: [5, 3, 3, 3], batch_norm: true}
  head: {type: dense, units: [1024, 256], dropout: 0.05}
train: {epochs: 80, batch_size: 64, loss: mse, learning_rate: 0.001, weight_decay: 0.05}
