"""Are scales, zero points, axes, biases and packing valid?"""
