name: xceptionnet
_target_: mnistlab.models.xception.Xception
