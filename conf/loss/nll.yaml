# For models that end in log-softmax.
_target_: torch.nn.NLLLoss
weight: null  # one for each class, or balanced
