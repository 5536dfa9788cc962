import torch


def by_singular_values(gradient, weight, decay):
    """What `orthogonalised` should give, in float64."""
    matrix = gradient.double().flatten(1)
    left, values, right = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for _ in range(3):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    even = (left * values / values.norm()) @ right * matrix.norm()
    return even.reshape(gradient.shape) + decay * matrix.square().mean().sqrt() * weight
