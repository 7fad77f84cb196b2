from .conformance.learners import check_learner as check_learner
from .conformance.ops import check_pipeop as check_pipeop
from .data.column import Column as Column
from .data.lazy.array import LazyTensor as LazyTensor
from .data.lazy.convert import (
    as_lazy_tensor as as_lazy_tensor,
    is_lazy_tensor as is_lazy_tensor,
    lazy_shape as lazy_shape,
    materialize as materialize,
)
from .data.measures import Measure as Measure, as_measure as as_measure
from .data.prediction import (
    Prediction as Prediction,
    PredictionClassif as PredictionClassif,
    PredictionMultilabel as PredictionMultilabel,
    PredictionRegr as PredictionRegr,
)
from .data.selectors import (
    selector_all as selector_all,
    selector_cardinality_greater_than as selector_cardinality_greater_than,
    selector_grep as selector_grep,
    selector_intersect as selector_intersect,
    selector_invert as selector_invert,
    selector_missing as selector_missing,
    selector_name as selector_name,
    selector_negative as selector_negative,
    selector_non_missing as selector_non_missing,
    selector_non_negative as selector_non_negative,
    selector_non_positive as selector_non_positive,
    selector_non_zero as selector_non_zero,
    selector_none as selector_none,
    selector_positive as selector_positive,
    selector_setdiff as selector_setdiff,
    selector_type as selector_type,
    selector_union as selector_union,
)
from .data.splits import Resampling as Resampling, partition as partition
from .data.task import Task as Task, output_dim_for as output_dim_for
from .data.task_types import (
    TaskClassif as TaskClassif,
    TaskMultilabel as TaskMultilabel,
    TaskRegr as TaskRegr,
    as_task_classif as as_task_classif,
    as_task_multilabel as as_task_multilabel,
    as_task_regr as as_task_regr,
)
from .errors import (
    DataError as DataError,
    Error as Error,
    ExportError as ExportError,
    GraphError as GraphError,
    LoadError as LoadError,
    ParamError as ParamError,
    RegistryError as RegistryError,
    SaveError as SaveError,
    ShapeError as ShapeError,
    TrainingError as TrainingError,
)
from .evaluation.importance import (
    ImportanceResult as ImportanceResult,
    permutation_importance as permutation_importance,
)
from .evaluation.resampling import benchmark as benchmark, resample as resample
from .evaluation.results import BenchmarkResult as BenchmarkResult, ResampleResult as ResampleResult
from .evaluation.tuner import auto_tuner as auto_tuner
from .evaluation.tuning import TuneResult as TuneResult, tune as tune
from .export.onnx import export_onnx as export_onnx
from .export.program import export_program as export_program
from .export.source.classes import to_source as to_source
from .graph.channel import NO_OP as NO_OP, Channel as Channel
from .graph.descriptor import (
    ModelDescriptor as ModelDescriptor,
    model_descriptor_to_module as model_descriptor_to_module,
    model_descriptor_union as model_descriptor_union,
)
from .graph.graph import Graph as Graph, as_graph as as_graph, chain_graphs as chain_graphs, gunion as gunion
from .graph.pipeop import PipeOp as PipeOp
from .graph.torch_op import PipeOpTorch as PipeOpTorch
from .learners.bagging import bagging as bagging
from .learners.conversion import as_learner as as_learner
from .learners.learner import Learner as Learner
from .outputs.loss import TorchLoss as TorchLoss
from .outputs.wrapped import as_torch_loss as as_torch_loss
from .params import Params as Params, ParamSet as ParamSet, ParamVals as ParamVals
from .params.tuning import to_tune as to_tune
from .pipeops.custom import pipeop_torch as pipeop_torch
from .pipeops.layers.activations import GEGLU as GEGLU, ReGLU as ReGLU
from .pipeops.preprocessing.base import (
    ColumnParams as ColumnParams,
    PipeOpColumnwise as PipeOpColumnwise,
    PipeOpPreprocess as PipeOpPreprocess,
)
from .pipeops.transforms.base import PipeOpPreprocTorch as PipeOpPreprocTorch
from .pipeops.transforms.custom import pipeop_preproc_torch as pipeop_preproc_torch
from .registry.lookups import (
    lrn as lrn,
    lrns as lrns,
    mlr3torch_callbacks as mlr3torch_callbacks,
    mlr3torch_losses as mlr3torch_losses,
    mlr3torch_optimizers as mlr3torch_optimizers,
    mlr_functions as mlr_functions,
    mlr_graphs as mlr_graphs,
    mlr_learners as mlr_learners,
    mlr_measures as mlr_measures,
    mlr_pipeops as mlr_pipeops,
    mlr_resamplings as mlr_resamplings,
    mlr_tasks as mlr_tasks,
    msr as msr,
    msrs as msrs,
    nn as nn,
    po as po,
    pos as pos,
    ppl as ppl,
    rsmp as rsmp,
    t_clbk as t_clbk,
    t_clbks as t_clbks,
    t_loss as t_loss,
    t_losses as t_losses,
    t_opt as t_opt,
    t_opts as t_opts,
    tsk as tsk,
)
from .runtime.devices import auto_device as auto_device
from .saving.files import load as load, save as save
from .shapes import (
    Dim as Dim,
    Shape as Shape,
    Shapes as Shapes,
    assert_dim_in_range as assert_dim_in_range,
    assert_known_dims as assert_known_dims,
    assert_ndim as assert_ndim,
    assert_not_batch_dim as assert_not_batch_dim,
    assert_positive_extent as assert_positive_extent,
    assert_same_batch_size as assert_same_batch_size,
    assert_same_ndim as assert_same_ndim,
    assert_shape as assert_shape,
    assert_shapes as assert_shapes,
    broadcast_shapes as broadcast_shapes,
    common_size as common_size,
    is_known as is_known,
    reshape_output_shape as reshape_output_shape,
    resolve_dim as resolve_dim,
    shape_to_str as shape_to_str,
)
from .sklearn import (
    LearnerClassifier as LearnerClassifier,
    LearnerRegressor as LearnerRegressor,
    as_sklearn as as_sklearn,
)
from .training.callback import (
    TorchCallback as TorchCallback,
    as_torch_callback as as_torch_callback,
    torch_callback as torch_callback,
)
from .training.callbacks.schedulers import as_lr_scheduler as as_lr_scheduler
from .training.callbacks.unfreeze import (
    select_all as select_all,
    select_grep as select_grep,
    select_invert as select_invert,
    select_name as select_name,
    select_none as select_none,
)
from .training.optimizers import TorchOptimizer as TorchOptimizer, as_torch_optimizer as as_torch_optimizer
