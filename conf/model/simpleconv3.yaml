name: simpleconv3
_target_: mnistlab.models.simpleconv3.SimpleConv3
