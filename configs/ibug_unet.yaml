# 68 points from the heatmaps of a U-Net with random initial weights, on 300-W's course split.
#   python train.py --config configs/ibug_unet.yaml --data 300W_DIRECTORY
# Training time on two Zen 5 cores: about 30 min.
format_version: 1
data:
  terms: Non-commercial use only, by the terms of 300-W.
  labels: labels_ibug_300W_train.xml
  validation_share: 0.05
crop: {width: 128, height: 128, region: box, margin: 0.2}
augment:
  rotation: 25
  shift: 0.05
  scale: 0.15
  shear: 5
  flip: true
  brightness: 0.1
  contrast: 0.25
  gamma: 0.4
  blur: 0.2
  occlusion: 0.4
model:
  backbone: {type: unet, channels: [16, 48, 96, 128, 192], skip_finest: 1}
  head: {type: heatmap, sigma: 1.0}
train: {epochs: 138, batch_size: 16, loss: l1, learning_rate: 0.003, weight_decay: 0.05}
