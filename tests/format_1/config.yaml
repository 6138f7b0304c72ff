format_version: 1
data: {path: "synthetic:300"}
crop: {width: 32, height: 32, region: box, margin: 0.6}
augment: {rotation: 10, rough_box: 0.3, flip: true}
model:
  backbone: {type: mobile, channels: [8, 16], blocks: [0, 1]}
  head: {type: spatial, stride: 4}
train: {epochs: 4, repeats: 8, batch_size: 16, loss: distance, optimizer: muon, learning_rate: 0.01, averaging: 0.1, precision: float32}
predict: {passes: 2, mirror: true}
