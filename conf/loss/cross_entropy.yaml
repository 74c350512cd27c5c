_target_: torch.nn.CrossEntropyLoss
label_smoothing: 0.0
weight: null  # one for each class, or balanced
