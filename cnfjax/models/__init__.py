"""The models, as pytrees."""

from cnfjax.models.base import Change, Core, Model, apply
from cnfjax.models.cnf import CNF, Layer
from cnfjax.models.conversions import to_cnf, to_params
from cnfjax.models.functional import Functional
from cnfjax.models.initial import init
from cnfjax.models.lipschitz import lipschitz_bound, product_bound
from cnfjax.models.max_affine import MaxAffine, from_directions
from cnfjax.models.params import Params, constrain
from cnfjax.models.relu_mlp import to_relu_mlp

__all__ = [
    "CNF",
    "Change",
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
    "to_cnf",
    "to_params",
    "to_relu_mlp",
]
