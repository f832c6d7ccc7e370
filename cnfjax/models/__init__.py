"""The models, as pytrees."""

from cnfjax.models.base import Model, apply, lipschitz_bound
from cnfjax.models.functional import Functional
from cnfjax.models.max_affine import MaxAffine, from_directions, norm_rounding

__all__ = [
    "Functional",
    "MaxAffine",
    "Model",
    "apply",
    "from_directions",
    "lipschitz_bound",
    "norm_rounding",
]
