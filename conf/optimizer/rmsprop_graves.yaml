name: rmsprop_graves
lr: 1.0e-4
alpha: 0.95
momentum: 0.9
eps: 1.0e-4
weight_decay: 0.0
