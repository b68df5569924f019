"""Settings for what is taken out of the connectivity before a model sees it."""

from dataclasses import dataclass

from bids_ecgcn.settings.option import Settings, option


@dataclass(frozen=True, kw_only=True)
class AdjustmentSettings(Settings):
    """What is removed from the connectivity, as fitted on training subjects."""

    harmonize: str | None = option(
        None,
        "Remove differences between the values of this column (a site, say) with ComBat.",
        aliases=("--harmonise",),
        metavar="COL",
    )
    covariates: tuple[str, ...] = option(
        (), "Regress these columns, such as age or mean_fd, out of the connectivity.", metavar="COL"
    )

    @property
    def adjusted_for(self) -> tuple[str, ...]:
        return (*self.covariates, *([self.harmonize] if self.harmonize else []))
