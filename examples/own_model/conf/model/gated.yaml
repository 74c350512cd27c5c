_target_: gated.GatedNet
width: 8
