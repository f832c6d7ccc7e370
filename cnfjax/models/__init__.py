"""The models, as pytrees."""

from cnfjax.models.affine_map import AffineMap
from cnfjax.models.architectures.cnf import init
from cnfjax.models.base import Model, apply, split
from cnfjax.models.certified import lipschitz_bound, product_bound
from cnfjax.models.conversions import to_cnf, to_params
from cnfjax.models.core import Core
from cnfjax.models.cores.cnf import CNF, Layer
from cnfjax.models.cores.max_affine import MaxAffine, from_directions
from cnfjax.models.cores.relu_mlp import to_relu_mlp
from cnfjax.models.functional import Functional
from cnfjax.models.params import Params, constrain

__all__ = [
    "CNF",
    "AffineMap",
    "Core",
    "Functional",
    "Layer",
    "MaxAffine",
    "Model",
    "Params",
    "apply",
    "constrain",
    "from_directions",
    "init",
    "lipschitz_bound",
    "product_bound",
    "split",
    "to_cnf",
    "to_params",
    "to_relu_mlp",
]
