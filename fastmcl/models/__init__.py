"""Networks, one family a file.

A generator has `latent`, and maps `[N, latent]` noise, and a condition if it takes one, to samples.
A discriminator has `features`, and maps samples to `[N, features, *patches]`; the heads belong to the loss.
"""
