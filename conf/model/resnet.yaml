defaults:
  - resnet50
