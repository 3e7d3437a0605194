"""Telling whether a saved state is of a loader's own rows, without reading any. No path goes in, so files may move."""

from typing import NamedTuple

from gpu_shuffle.common import callers
from gpu_shuffle.common.digests import digest
from gpu_shuffle.sources.fragments import ROW, Types
from gpu_shuffle.sources.scan import Scan

_SAMPLED_COLUMNS = 8


class DataFingerprint(NamedTuple):
    """States keep these hashes, so a change to one makes resumed loaders warn or refuse."""

    split: str
    columns: str
    """Which were sampled for `contents` and `extremes`."""
    layout: str
    contents: str
    extremes: str
    """Of the columns' least and greatest values, which no layout changes. Empty if they are not known."""

    @classmethod
    def of(cls, scan: Scan, types: Types) -> "DataFingerprint":
        sampled = {name: types[name] for name in sorted(types.keys() - {ROW})[:_SAMPLED_COLUMNS]}
        contents = [(one.fingerprint(sampled), scan.filters or None) for one in scan.fragments]
        extremes = [] if scan.filters else [scan.statistics(name)[:2] for name in sampled]
        known = any(low is not None for low, _ in extremes)
        # The first release hashed dask-cudf's partitions on the host, and those hashes cannot be compared with these.
        columns = [*sampled, None] if scan.on_gpu and scan.identity else list(sampled)
        parts = scan.splits, columns, [one.stored_rows for one in scan.fragments], contents, extremes
        hashes = cls(*(digest(part)[:8] for part in parts))
        return hashes if known else hashes._replace(extremes="")

    def check(self, saved: "DataFingerprint", description: str, epoch: int) -> None:
        """Before the rest of `epoch` is resumed."""
        if saved.split != self.split:
            raise ValueError(
                f"The state is from the middle of an epoch over another split than {description}. Call split with "
                f"the fractions and seed that it had then, and take the same part; or go on with seek({epoch + 1}, 0)."
            )
        if saved.columns != self.columns:
            return  # Nothing was sampled from both.
        rewritten = saved.layout != self.layout and self.extremes and saved.extremes == self.extremes
        if saved.contents != self.contents and not rewritten:
            callers.warn(
                f"The state was saved over other data than {description}, or that data was written again. Unless "
                f"it has the same rows in the same order, the rest of epoch {epoch} will miss some and repeat others: "
                f"pass the earlier data, or go on with seek({epoch + 1}, 0)."
            )
