_target_: mnistlab.models.vit.ViT
name: vit
patches: 4   # along each side
width: 64
depth: 2
heads: 4
dropout: 0.0
