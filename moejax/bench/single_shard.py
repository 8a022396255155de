"""One device's shard of a parallel model, as a model of its own that never communicates."""

import dataclasses

from moejax.loading.abstract_model import AbstractModel, M
from moejax_kernels.quantization.formats import Weight
from moejax_models.context import KernelOptions
from moejax_models.parallel.mesh import Parallel
from moejax_models.parallel.sharding import shard_region
from moejax_models.weights.slicing import shape_of
from moejax_models.weights.specs import WeightLoader, WeightSpec


def first_shard(model: AbstractModel[M]) -> AbstractModel[M]:
    """The first device's shard. Its work is real, but its results are not."""

    def make(loader: WeightLoader, options: KernelOptions) -> M:
        def load(spec: WeightSpec) -> Weight:
            shape = shape_of(shard_region(model.shardings[spec.name], spec.shape, 0))
            return loader(dataclasses.replace(spec, shape=shape))

        return model.make(load, options)

    alone = dataclasses.replace(model.options, parallel=Parallel())
    return AbstractModel(make, model.precision, alone, folded=model.folded)
