"""Training of the post-filter network with a perceptual loss, which needs torch."""
