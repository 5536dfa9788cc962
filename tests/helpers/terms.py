"""A plugin with a loss term for each side."""

import fastmcl

BOTH = {"generator.terms.matching": 3.0, "discriminator.terms.small_features": 0.5}


@fastmcl.register_term("matching")
def matching(batch):
    pairs = zip(batch.real_features, batch.fake_features, strict=True)
    features = sum((real.mean(0) - fake.mean(0)).square().mean() for real, fake in pairs)
    return features + (batch.step + 1) * (batch.real.mean(0) - batch.fake.mean(0)).square().mean()


@fastmcl.register_term("small_features")
def small_features(batch):
    return sum(x.square().mean() for x in batch.real_features + batch.fake_features)
