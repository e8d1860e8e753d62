"""The codebook search and rate control, which turn features into indices. No decoder needs them."""
