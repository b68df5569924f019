"""The discriminative and generative LSTM of Dvornek et al. (2019)."""

from torch import Generator, Tensor, nn

from bids_ecgcn.models.nets.layers import dense, lstm
from bids_ecgcn.models.nets.runtime import Dropout

COMMUNITIES, CLASS_UNITS, DROPOUT = 50, 20, 0.5


class JointLstm(nn.Module):
    """One LSTM for two tasks: its hidden states give the class, its last cell state the signal."""

    def __init__(self, regions: int, seed: int) -> None:
        super().__init__()
        generator = Generator().manual_seed(seed)
        self.communities = lstm(regions, COMMUNITIES, generator)
        self.discriminator = lstm(COMMUNITIES, CLASS_UNITS, generator)
        self.head = dense(CLASS_UNITS, 1, generator)
        self.generator = dense(COMMUNITIES, regions, generator)
        self.dropout = Dropout(DROPOUT, seed)

    @property
    def memberships(self) -> Tensor:
        """(region, community): the generative weights, which are never negative."""
        return self.generator.weight.abs()

    def forward(self, clips: Tensor) -> tuple[Tensor, Tensor]:
        """(frame, clip, region) to the (clip,) logits and the (clip, region) next frame."""
        hidden, (_, cell) = self.communities(clips)
        summary = self.discriminator(self._dropped(hidden))[0]
        logits = self.head(self._dropped(summary)).mean(dim=0)[:, 0]
        return logits, self._dropped(cell[0]) @ self.memberships.T + self.generator.bias

    def _dropped(self, values: Tensor) -> Tensor:
        return self.dropout(values) if self.training else values
