# The quickstart with layers of keras-cv: pip install -e '.[keras-cv]'
#   python train.py --config configs/quickstart_keras_cv.yaml
# Training time on two Zen 5 cores: about 18 s.
format_version: 1
data: {path: "synthetic:2000"}
crop: {width: 48, height: 48}
augment:
  rotation: 10
  shift: 0.05
  scale: 0.1
  flip: true
  layers:
    - {name: keras_cv.RandomCutout, args: {height_factor: 0.2, width_factor: 0.2}}
    - {name: keras_cv.RandomSharpness, args: {factor: 0.5}}
    - {name: keras.RandomContrast, args: {factor: 0.2}}
model:
  backbone: {type: cnn, channels: [16, 32, 64], padding: same, batch_norm: true}
  head: {type: dense, units: [128]}
train: {epochs: 15, batch_size: 32, loss: l1, learning_rate: 0.002}
