"""`TorchShufflingDataset` of ray_shuffling_data_loader."""

from collections.abc import Hashable, Iterable
from typing import Any

from gpu_shuffle.backends.choice import Device
from gpu_shuffle.columns.specs import Reshaped, Spec
from gpu_shuffle.common import checks, dtypes
from gpu_shuffle.datasets import dataset_runtime, trainer_dealing
from gpu_shuffle.engines.base import DEFAULT_CONCURRENT_EPOCHS, Engine
from gpu_shuffle.loader import TorchStream
from gpu_shuffle.sources.scan import Scan
from gpu_shuffle.tensors import PairAssembler


class TorchShufflingDataset(TorchStream):
    """Globally shuffled `(data, label)` pairs, where `data` has a tensor for each feature column.

    A feature is `(B, 1)` or `(B, *shape)`, and the label `(B, 1)` or `(B, label_shape)`. Types default
    to float32, and `feature_columns` to all but the label. Otherwise it is as `ShufflingDataset`.
    """

    def __init__(
        self,
        filenames: Any,
        num_epochs: int,
        num_trainers: int,
        batch_size: int,
        rank: int,
        drop_last: bool = False,
        num_reducers: int | None = None,
        max_concurrent_epochs: int = DEFAULT_CONCURRENT_EPOCHS,
        feature_columns: Any = None,
        feature_shapes: Any = None,
        feature_types: Any = None,
        label_column: str | None = None,
        label_shape: int | None = None,
        label_type: Any = None,
        *,
        seed: int = 0,
        device: Any = None,
        engine: Engine | None = None,
    ) -> None:
        dealing = trainer_dealing(num_epochs, num_trainers, batch_size, rank, drop_last, seed)
        if label_column is None:
            raise ValueError("label_column is missing. Name the label's column, or use Loader for data with none.")
        label = _spec(checks.column_name("label_column", label_column), label_shape, label_type)

        def specs(scan: Scan) -> dict[Hashable, Spec]:
            names = (
                [name for name in scan.names if name != label_column] if feature_columns is None else feature_columns
            )
            return dict(enumerate([*_features(names, feature_shapes, feature_types), label]))

        runtime = dataset_runtime(filenames, specs, Device.choose(device), engine, num_reducers, max_concurrent_epochs)
        super().__init__(runtime, dealing, PairAssembler(runtime.recipe))
        self.start()


def _features(columns: Any, shapes: Any, types: Any) -> list[Reshaped]:
    names = [checks.column_name("Each of feature_columns", name) for name in _listed(columns)]
    # For one column, a tuple of numbers is its shape; for several, it has a shape for each.
    lone_shape = len(names) == 1 and isinstance(shapes, tuple) and all(isinstance(size, int) for size in shapes)
    given = {"feature_shapes": [shapes] if lone_shape else _listed(shapes), "feature_types": _listed(types)}
    for argument, items in given.items():
        if items and len(items) != len(names):
            raise ValueError(f"{argument} has {len(items)} items for {len(names)} feature_columns. Give one for each.")
    return list(map(_spec, names, *(items or [None] * len(names) for items in given.values())))


def _spec(name: str, shape: Any, dtype: Any) -> Reshaped:
    sizes = tuple(checks.integer(f"The shape of {name!r}", size, 1) for size in _listed(shape))
    return Reshaped(name, "float32" if dtype is None else dtypes.parse(dtype), None if shape is None else sizes)


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | type) else [value]
