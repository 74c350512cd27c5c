name: adagrad
lr: 0.01
eps: 1.0e-10
weight_decay: 0.0
