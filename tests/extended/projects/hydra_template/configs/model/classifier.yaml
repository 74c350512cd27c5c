_target_: src.models.classifier.Classifier
width: 8
optimizer: {_target_: torch.optim.Adam, _partial_: true, lr: 0.01}
