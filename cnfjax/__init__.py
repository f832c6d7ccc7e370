"""Stand-ins for costly convex functionals that are convex and Lipschitz by construction."""

import importlib
from types import ModuleType

from cnfjax import representer, risk, spaces
from cnfjax.calculus import Solution, argmin, conjugate, prox
from cnfjax.certify.audit import Audit, Witness, audit
from cnfjax.certify.bounds import Envelope, bounds, envelope
from cnfjax.certify.jensen import jensen_gap
from cnfjax.certify.steepest import SteepestSlope, lipschitz_lower_bound
from cnfjax.data.weights import from_weights
from cnfjax.fitting.cuts import SimplificationReport, from_cuts, simplify
from cnfjax.fitting.fit.driver import fit
from cnfjax.fitting.fit.report import FitReport, History
from cnfjax.fitting.fit.ridge import self_tuning_ridge
from cnfjax.fitting.hull.driver import HullReport, convex_hull
from cnfjax.fitting.nets import Recipe, ball_net, box_net, simplex_net, uniform_recipe
from cnfjax.fitting.reconstruct.driver import reconstruct
from cnfjax.fitting.reconstruct.report import ReconstructionReport
from cnfjax.fitting.refine.driver import refine
from cnfjax.fitting.refine.report import RefinementReport
from cnfjax.fitting.regress.driver import regress
from cnfjax.fitting.regress.report import RegressionReport
from cnfjax.interop.epigraphs import Epigraph, epigraph
from cnfjax.interop.export import export
from cnfjax.interop.expressions import planes, to_cvxpy
from cnfjax.interop.files import load, save
from cnfjax.kernel import argmax_affine, max_affine
from cnfjax.models import (
    CNF,
    Functional,
    Layer,
    MaxAffine,
    Model,
    Params,
    anchor,
    apply,
    compose,
    constrain,
    from_directions,
    init,
    init_smooth,
    integral,
    lipschitz_bound,
    maximum,
    minimum,
    norm,
    product_bound,
    restrict,
    sum_squares,
    to_cnf,
    to_params,
    to_relu_mlp,
)
from cnfjax.models.cores.relu_mlp import ExtremumMLP, ReluMLP
from cnfjax.models.regrid import regrid
from cnfjax.optimum import Duals, Optimum, maximize, minimize
from cnfjax.oracles import Optimization, optimize

__version__ = "0.2.0"

__all__ = [
    "CNF",
    "Audit",
    "Duals",
    "Envelope",
    "Epigraph",
    "ExtremumMLP",
    "FitReport",
    "Functional",
    "History",
    "HullReport",
    "Layer",
    "MaxAffine",
    "Model",
    "Optimization",
    "Optimum",
    "Params",
    "Recipe",
    "ReconstructionReport",
    "RefinementReport",
    "RegressionReport",
    "ReluMLP",
    "SimplificationReport",
    "Solution",
    "SteepestSlope",
    "Witness",
    "anchor",
    "apply",
    "argmax_affine",
    "argmin",
    "audit",
    "ball_net",
    "bounds",
    "box_net",
    "compose",
    "conjugate",
    "constrain",
    "convex_hull",
    "envelope",
    "epigraph",
    "export",
    "fit",
    "from_cuts",
    "from_directions",
    "from_weights",
    "init",
    "init_smooth",
    "integral",
    "jensen_gap",
    "lipschitz_bound",
    "lipschitz_lower_bound",
    "load",
    "max_affine",
    "maximize",
    "maximum",
    "minimize",
    "minimum",
    "norm",
    "optimize",
    "planes",
    "product_bound",
    "prox",
    "reconstruct",
    "refine",
    "regress",
    "regrid",
    "representer",
    "restrict",
    "risk",
    "save",
    "self_tuning_ridge",
    "simplex_net",
    "simplify",
    "spaces",
    "sum_squares",
    "to_cnf",
    "to_cvxpy",
    "to_params",
    "to_relu_mlp",
    "uniform_recipe",
]


def __getattr__(name: str) -> ModuleType:
    """These two need extras, so they are imported on use."""
    if name in ("plot", "sklearn"):
        return importlib.import_module(f"cnfjax.{name}")
    raise AttributeError(f"module 'cnfjax' has no attribute {name!r}")
