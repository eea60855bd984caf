"""A track as it is now, for a thread that searches it while the loop goes on adding to it."""

import copy

from ...stream.model.rows import FOREVER, NO_TIME
from .timeline.track import Track


class TrackSnapshot(Track):
    """Segments never change, so it shares them. It keeps their activities alive."""

    def __init__(self, track: Track) -> None:
        vars(self).update(vars(track))
        self.tiers = [tier.copy() for tier in track.tiers]
        # Reading can give a lane its slot.
        self.lanes = copy.deepcopy(track.lanes, {id(track.process): track.process})
        self._kept_alive = track.held(NO_TIME, FOREVER)
