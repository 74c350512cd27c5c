# For the 1,000 pictures of mouths in Chainer's image-folder tutorial. Give their folder as DATASET.
defaults:
  - override /model: simpleconv3
  - override /optimizer: sgd
  - override /schedule: one_cycle

dataset: {size: 60, channels: 3}
augment: {crop: 4, flip: true}
optimizer: {lr: 0.02, weight_decay: 5.0e-4}
trainer: {max_epochs: 40, batch_size: 64}
