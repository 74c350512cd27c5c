"""Plans that turn a convolution's three passes into products. A linear layer is a 1x1 convolution.

Images are stored as [image, y, x, channel] and weights as [filter, ky, kx, channel].
"""
