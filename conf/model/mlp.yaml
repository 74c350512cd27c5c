name: mlp
_target_: mnistlab.models.mlp.MLP
hidden_size: 100
init: he
