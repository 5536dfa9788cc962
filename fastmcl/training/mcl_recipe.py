"""MCL-GAN: one discriminator body with M heads. With one head it is the ordinary GAN."""

from torch import Tensor

from fastmcl.training.adversarial import Adversarial, statistics
from fastmcl.training.pixels import to_network
from fastmcl.training.recipe import Context, Phase, Recipe, Statistics


class MclGan(Adversarial):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.body, self.head = self.networks["discriminator"], self.networks["head"]

    def discriminator_loss(
        self, step: Tensor, noise: Tensor, real: Tensor, labels: Tensor | None = None
    ) -> tuple[Tensor, Statistics]:
        balance_scale, lcnn_scale = self.scales(step)
        # Two passes, because one joint batch would mix real and fake in BatchNorm's statistics.
        output = self.head.discriminator_loss(
            self.body(to_network(real, self.channels_last)),
            self.body(self.generator(noise)),
            balance_scale=balance_scale,
            lcnn_scale=lcnn_scale,
            labels=labels,
        )
        return output.loss, statistics(output)

    def generator_loss(self, step: Tensor, noise: Tensor) -> tuple[Tensor, Statistics]:
        balance_scale, lcnn_scale = self.scales(step)
        fake, penalty, penalty_statistics = self.generate(noise, lcnn_scale)
        output = self.head.generator_loss(self.body(fake), balance_scale=balance_scale)
        return output.loss + penalty, statistics(output) | penalty_statistics


def mcl_recipe(context: Context) -> Recipe:
    gan = MclGan(context)
    return gan.recipe([
        Phase("discriminator", ("discriminator", "head"), gan.draw_noise_and_data, gan.discriminator_loss),
        Phase("generator", ("generator",), gan.draw_noise, gan.generator_loss),
    ])  # fmt: skip
