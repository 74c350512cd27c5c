# Fashion-MNIST in a few minutes on two cores.
defaults:
  - override /model: vgg
  - override /dataset: fashion-mnist
  - override /optimizer: nesterov
  - override /schedule: one_cycle

model: {stages: [[32], [64], [96, 96]]}
augment: {flip: true}
loss: {label_smoothing: 0.1}
optimizer: {lr: 0.05, weight_decay: 5.0e-4}
trainer: {max_epochs: 5, batch_size: 128}
