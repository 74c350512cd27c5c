name: nesterov
lr: 0.01
momentum: 0.9
weight_decay: 1.0e-5
