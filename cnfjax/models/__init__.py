"""The models, as pytrees."""

from cnfjax.models.affine_map import AffineMap
from cnfjax.models.algebra import anchor, maximum, minimum
from cnfjax.models.architectures.cnf import init
from cnfjax.models.architectures.init_smooth import init_smooth
from cnfjax.models.base import Core, Model, split
from cnfjax.models.certified import lipschitz_bound, product_bound
from cnfjax.models.composition import compose, norm, restrict, sum_squares
from cnfjax.models.conversions import to_cnf, to_params
from cnfjax.models.cores.cnf import CNF, Layer
from cnfjax.models.cores.max_affine import MaxAffine, from_directions
from cnfjax.models.cores.relu_mlp import to_relu_mlp
from cnfjax.models.evaluation import apply
from cnfjax.models.functional import Functional
from cnfjax.models.integration import integral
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
    "anchor",
    "apply",
    "compose",
    "constrain",
    "from_directions",
    "init",
    "init_smooth",
    "integral",
    "lipschitz_bound",
    "maximum",
    "minimum",
    "norm",
    "product_bound",
    "restrict",
    "split",
    "sum_squares",
    "to_cnf",
    "to_params",
    "to_relu_mlp",
]
