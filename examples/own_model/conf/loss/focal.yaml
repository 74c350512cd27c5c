_target_: gated.FocalLoss
gamma: 2
