"""Training the front end's denoiser. It takes the `perceptual` extra, for torch."""
