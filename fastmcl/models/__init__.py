"""Networks, one family a file.

A generator has `latent`, and maps `[N, latent]` noise to samples as `activation(pre_activation(noise))`.
A discriminator has `features`, and maps samples to `[N, features]`; the heads belong to the loss.
"""
