"""Which pictures a user asks for: seeds and saved latents, and the classes, texts or inputs that go with them."""

from collections.abc import Callable, Iterable
from os import PathLike

from fastmcl.data.decode import Progress
from fastmcl.errors import UserError
from fastmcl.inference.arguments import optional_path
from fastmcl.inference.conditions import OPTIONS, Conditions, check_conditions, given_conditions, run_conditions
from fastmcl.inference.latent_files import Source, listed_sources, read_latents
from fastmcl.inference.latents import Latent
from fastmcl.inference.seeds import Seeds, listed_seeds, noise_of_seeds
from fastmcl.inference.trained import TrainedRun

Names = str | int | Iterable[str | int]


def listed_names(given: Names) -> list[str]:
    return [str(given)] if isinstance(given, str) or not isinstance(given, Iterable) else [str(x) for x in given]


class Choice:
    """Making one checks the request and reads no file."""

    def __init__(
        self,
        trained: TrainedRun,
        decoding: Progress,
        warn: Callable[[str], None],
        *,
        seeds: Seeds | None = None,
        latents: Source | list[Source] | None = None,
        classes: Names = (),
        texts: Names = (),
        inputs: str | PathLike[str] | None = None,
    ) -> None:
        self.trained, self.decoding, self._warn = trained, decoding, warn
        self._seeds = [] if seeds is None else listed_seeds(seeds)
        self._sources = listed_sources(latents)
        self.classes, self._texts = listed_names(classes), listed_names(texts)
        self.pictures = optional_path(inputs)
        check_conditions(trained, self.classes, self._texts, self.pictures)

    @property
    def names_latents(self) -> bool:
        return bool(self._seeds or self._sources)

    @property
    def files(self) -> list[str | PathLike[str] | None]:
        """Those that it reads."""
        return [self.pictures, *(source for source in self._sources if isinstance(source, str | PathLike))]

    def conditions(self) -> Conditions | None:
        return given_conditions(self.trained, self.classes, self._texts, self.pictures, self.decoding, self._warn)

    def latents(self) -> list[Latent]:
        """The saved ones, then the seeds'. Unless the user gives conditions, each has its own."""
        trained, gives_conditions = self.trained, bool(self.classes or self._texts or self.pictures)
        saved = [latent for source in self._sources for latent in read_latents(trained, source, self._warn)]
        if any(latent.is_in_w for latent in saved):
            if gives_conditions and not self._seeds and all(latent.is_in_w for latent in saved):
                raise UserError("latents in W hold their class already; leave out --class")
            if trained.is_truncated:
                self._warn("--truncation leaves latents in W as they are")
        lacks_one = any(latent.condition is None and not latent.is_in_w for latent in saved)
        if trained.task.condition is not None and lacks_one and not gives_conditions:
            raise UserError(f"these latents need {OPTIONS[trained.task.condition]}, since the run is conditional")
        pool = run_conditions(trained, self.decoding) if self._seeds and not gives_conditions else None
        return saved + [
            Latent(noise, None if pool is None else pool[seed % len(pool)], seed)
            for seed, noise in zip(self._seeds, noise_of_seeds(self._seeds, trained.noise_size), strict=True)
        ]
