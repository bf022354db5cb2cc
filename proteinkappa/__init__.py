"""From labelled images to a checked submission: multilabel microscopy and ordinal grading on fastai."""

__version__ = "0.3.0.dev0"

import ast
from functools import cache
from importlib import import_module
from importlib.resources import files
from typing import TYPE_CHECKING

# Importing fastai takes seconds, so these imports run only when a name is first used.
# Editors and type checkers read them as they stand.
if TYPE_CHECKING:
    from .base.messages import InputError as InputError
    from .datasets.audit import audit as audit
    from .images.cache import cache_folder as cache_folder
    from .images.cache import cache_usage as cache_usage
    from .images.cache import clear_cache as clear_cache
    from .datasets.synthetic import make_graded as make_graded
    from .datasets.synthetic import make_rgby as make_rgby
    from .samples.stratification import make_folds as make_folds
    from .samples.stratification import make_holdout as make_holdout
    from .samples.hpa import HPA_CLASSES as HPA_CLASSES
    from .images.reading import read_image as read_image
    from .samples.loading import load_samples as load_samples
    from .decisions.cutpoints import fit_cutpoints as fit_cutpoints
    from .decisions.estimates import Estimate as Estimate
    from .decisions.estimates import cross_fit as cross_fit
    from .decisions.estimates import estimate_f1 as estimate_f1
    from .decisions.estimates import estimate_kappa as estimate_kappa
    from .decisions.rules import CutPoints as CutPoints
    from .decisions.rules import Thresholds as Thresholds
    from .decisions.rules import load_rule as load_rule
    from .decisions.scores import kappa as kappa
    from .decisions.scores import macro_f1 as macro_f1
    from .decisions.thresholds import fit_thresholds as fit_thresholds
    from .training.predictor_fitting import fit_predictor as fit_predictor
    from .inference.onnx_export import export_onnx as export_onnx
    from .inference.predictor import Predictor as Predictor
    from .inference.predictor import load_predictor as load_predictor
    from .reports.pictures import plot_activation as plot_activation
    from .reports.pictures import plot_worst_errors as plot_worst_errors
    from .reports.plots import plot_confusion as plot_confusion
    from .reports.plots import plot_f1_curves as plot_f1_curves
    from .reports.plots import plot_grade_scores as plot_grade_scores
    from .reports.plots import plot_history as plot_history
    from .reports.plots import plot_reliability as plot_reliability
    from .reports.plots import plot_roc as plot_roc
    from .reports.plots import plot_score_histograms as plot_score_histograms
    from .reports.plots import plot_shares as plot_shares
    from .runs.blending import blend as blend
    from .runs.offline import gather_offline as gather_offline
    from .runs.recipes import RECIPES as RECIPES
    from .runs.recipes import Recipe as Recipe
    from .evaluation.comparison import compare_runs as compare_runs
    from .evaluation.comparison import tabulate_runs as tabulate_runs
    from .evaluation.run import Run as Run
    from .runs.evaluation import evaluate_predictor as evaluate_predictor
    from .runs.training import cross_validate as cross_validate
    from .runs.training import train as train
    from .loaders.augment import Augmentation as Augmentation
    from .loaders.blocks import GradeBlock as GradeBlock
    from .loaders.blocks import PhotoBlock as PhotoBlock
    from .loaders.blocks import RGBYBlock as RGBYBlock
    from .training.averaging import WeightAveraging as WeightAveraging
    from .loaders.dataloaders import ordinal_datablock as ordinal_datablock
    from .loaders.dataloaders import ordinal_dls as ordinal_dls
    from .loaders.dataloaders import rgby_datablock as rgby_datablock
    from .loaders.dataloaders import rgby_dls as rgby_dls
    from .training.learners import ordinal_learner as ordinal_learner
    from .training.learners import rgby_learner as rgby_learner
    from .training.losses import AsymmetricLoss as AsymmetricLoss
    from .training.losses import CrossEntropyKappaLoss as CrossEntropyKappaLoss
    from .training.losses import FocalLovaszLoss as FocalLovaszLoss
    from .training.losses import GradeCrossEntropy as GradeCrossEntropy
    from .training.losses import GradeRegressionLoss as GradeRegressionLoss
    from .training.losses import KappaLoss as KappaLoss
    from .training.losses import LovaszLoss as LovaszLoss
    from .training.losses import MultiLabelFocalLoss as MultiLabelFocalLoss
    from .training.metrics import GradeAccuracy as GradeAccuracy
    from .training.metrics import MacroF1 as MacroF1
    from .training.metrics import MicroF1 as MicroF1
    from .training.metrics import MultiLabelAccuracy as MultiLabelAccuracy
    from .training.metrics import QuadraticKappa as QuadraticKappa
    from .training.schedules import fit_stages as fit_stages
    from .training.schedules import plot_schedule as plot_schedule
    from .options.stages import REFERENCE_CYCLES as REFERENCE_CYCLES
    from .options.stages import Stage as Stage
else:

    @cache
    def _modules() -> dict[str, str]:
        """The module of each public name, read from the imports above so that the list stands once."""
        tree = ast.parse(files(__name__).joinpath("__init__.py").read_bytes())
        imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and node.level)
        return {alias.name: node.module for node in imports for alias in node.names}

    def __getattr__(name: str) -> object:
        if name == "__all__":
            return list(_modules())
        if name not in _modules():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f".{_modules()[name]}", __name__), name)

    def __dir__() -> list[str]:
        return ["__version__", *_modules()]
