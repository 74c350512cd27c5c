name: cnn
_target_: mnistlab.models.cnn.CNN
filters: [20, 50]
kernel_size: 5
hidden_size: 500
dropout: 0.0
init: he
