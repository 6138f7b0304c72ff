# 68 points by an ImageNet ResNeXt-50, on 300-W's course split.
#   python train.py --config configs/ibug_resnext50.yaml --data 300W_DIRECTORY
# Training time on two Zen 5 cores: about 30 min.
format_version: 1
data:
  terms: Non-commercial use only, by the terms of 300-W.
  labels: labels_ibug_300W_train.xml
  validation_share: 0.05
crop: {width: 224, height: 224, region: box, margin: 0.2}
augment:
  rotation: 20
  shift: 0.05
  scale: 0.12
  shear: 5
  flip: true
  brightness: 0.1
  contrast: 0.25
  gamma: 0.4
  blur: 0.2
  occlusion: 0.2
model:
  backbone: {type: resnext50, weights: imagenet}
  head: {type: dense, pooling: average}
train: {epochs: 9, batch_size: 16, loss: l1, learning_rate: 0.002, weight_decay: 0.05}
