# The most accurate MNIST recipe that takes a few minutes on two cores.
defaults:
  - override /model: cnn
  - override /dataset: mnist
  - override /optimizer: adamw
  - override /schedule: one_cycle

model: {filters: [32, 64], dropout: 0.25}
augment: {crop: 2, cutout: 8}
loss: {label_smoothing: 0.1}
optimizer: {lr: 0.002, betas: [0.9, 0.99], weight_decay: 0.05}
trainer: {max_epochs: 32, batch_size: 128}
