# Kaggle's 15 points in both of its conventions, by three stages of an ImageNet ResNet-18.
#   python train.py --config configs/kaggle_best.yaml --data KAGGLE_DIRECTORY
# Training time on two Zen 5 cores: about 9 min.
format_version: 1
data:
  terms: The rules of Kaggle's Facial Keypoints Detection competition apply.
  two_conventions: true
  validation_share: 0.05
crop: {width: 128, height: 128}
augment:
  rotation: 15
  shift: 0.05
  scale: 0.1
  shear: 4
  stretch: 0.1
  bend: 0.03
  flip: true
  brightness: 0.1
  contrast: 0.25
  gamma: 0.5
  shading: 0.3
  blur: 0.15
  clutter: 0.2
model:
  backbone: {type: resnet18, weights: timm/resnet18.tv_in1k, stages: 3}
  head: {type: spatial, stride: 8}
train:
  epochs: 16
  batch_size: 32
  loss: distance
  optimizer: muon
  learning_rate: 0.002
  weight_decay: 0.1
  averaging: 0.1
predict: {mirror: true}
